# import "lib/floats.wgsl" as floats
{% macro declare(w, source) %}{{ floats.declare(w, source, 4) }}{% endmacro %}
{% macro quad(g, i) %}bitcast<vec4f>({{ g }}.values{{ i }}){% endmacro %}
