# import "lib/blocks.wgsl" as blocks
{% macro declare(w, source) %}{{ blocks.centered(w, source, 4) }}{% endmacro %}
{% macro quad(g, i) %}{{ blocks.quad(g, i, 4, 8) }}{% endmacro %}
{% macro word(g, i) %}{{ g }}.low[{{ i }}]{% endmacro %}
