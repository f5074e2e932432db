"""The site: its files, the server that sends them, and the Python that runs behind its page.

The browser imports `page` from here, so this file must import nothing.
"""
