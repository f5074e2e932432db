"""A developer's own script, page, data and wheels, which take the chat's place.

`calls` and `parameters` run in the browser, so this file must import nothing. The others run before serving.
"""
