{# weight = (q - 32) * d * scale, with a signed scale for each half of a group. #}
# import "lib/blocks.wgsl" as blocks

# macro declare(w, source)
{{ blocks.declare(w, source, 6, 2, 2) }}
fn {{ w }}_terms(g: {{ w }}_Group) -> Terms {
    return Terms(unpack2x16float(g.supers).x * bytes(g.scales ^ 0x8080u, 128.0).xy, 0.0);
}
# endmacro

{% macro quad(g, i) %}{{ blocks.quad(g, i, 6, 32) }}{% endmacro %}
