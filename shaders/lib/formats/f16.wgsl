# import "lib/floats.wgsl" as floats
{% macro declare(w, source) %}{{ floats.declare(w, source, 2) }}{% endmacro %}
{% macro quad(g, i) %}vec4f(unpack2x16float({{ floats.words(g, i) }}.x), unpack2x16float({{ floats.words(g, i) }}.y)){% endmacro %}
