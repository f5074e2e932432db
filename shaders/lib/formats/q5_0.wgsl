# import "lib/blocks.wgsl" as blocks
{% macro declare(w, source) %}{{ blocks.centered(w, source, 5) }}{% endmacro %}
{% macro quad(g, i) %}{{ blocks.quad(g, i, 5, 16) }}{% endmacro %}
