# import "lib/blocks.wgsl" as blocks
{% macro declare(w, source) %}{{ blocks.centered_k_quant(w, source, 6) }}{% endmacro %}
{% macro quad(g, i) %}{{ blocks.quad(g, i, 6, 32) }}{% endmacro %}
# set has_halves = true
