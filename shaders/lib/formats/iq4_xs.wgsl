# import "lib/blocks.wgsl" as blocks
{% macro declare(w, source) %}{{ blocks.centered_k_quant(w, source, 4, scales=1) }}{% endmacro %}
{% macro quad(g, i) %}{{ blocks.iq4_quad(g, i) }}{% endmacro %}
