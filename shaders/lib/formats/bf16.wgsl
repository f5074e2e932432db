# import "lib/floats.wgsl" as floats
{% macro declare(w, source) %}{{ floats.declare(w, source, 2) }}{% endmacro %}
{% macro quad(g, i) %}bitcast<vec4f>(({{ floats.words(g, i) }}.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xFFFF0000u)){% endmacro %}
