# import "lib/blocks.wgsl" as blocks
{% macro declare(w, source) %}{{ blocks.centered(w, source, 4) }}{% endmacro %}
{% macro quad(g, i) %}{{ blocks.iq4_quad(g, i) }}{% endmacro %}
