# import "lib/blocks.wgsl" as blocks
{% macro declare(w, source) %}{{ blocks.centered_k_quant(w, source, 3) }}{% endmacro %}
{% macro quad(g, i) %}{{ blocks.quad(g, i, 3, 4) }}{% endmacro %}
# set has_halves = true
