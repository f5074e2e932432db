# import "lib/blocks.wgsl" as blocks
{% macro declare(w, source) %}{{ blocks.shifted(w, source, 5) }}{% endmacro %}
{% macro quad(g, i) %}{{ blocks.quad(g, i, 5, 0) }}{% endmacro %}
# set has_offset = true
