{# weight = q * d * scale - dmin * min, with a 4-bit scale and min for each half of a group. #}
# import "lib/blocks.wgsl" as blocks

# macro declare(w, source)
{{ blocks.declare(w, source, 2, 2, 4) }}
fn {{ w }}_terms(g: {{ w }}_Group) -> Terms {
    let products = unpack_scales(g.supers).xyxy * nibbles(g.scales, 0.0);
    return Terms(products.xz, -products.yw);
}
# endmacro

{% macro quad(g, i) %}{{ blocks.quad(g, i, 2, 0) }}{% endmacro %}
# set has_offset = true
# set has_halves = true
