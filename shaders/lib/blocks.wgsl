{#
GGUF's 2- to 6-bit formats, as a pack stores them. Masking a word of the low bits (`nibbles`, or `pairs` below 4 bits),
and of `high` for the bits above those, leaves a quad with one weight in each byte. A format adds its `scales`, and for
K-quants the `supers` of 8 groups.
#}
# from "lib/weights.wgsl" import row_start

{# Item `index` of a row's `plane`, whose items are `size` bytes. A one-byte item may come with the next in its upper bits. #}
{% macro item(w, source, plane, index, size) -%}
{{ w }}_{{ "word" if size == 4 else "half" }}({{ row_start(source.plane(plane)) }} + ({{ index }}) * {{ size }}u)
{%- endmacro %}

# macro declare(w, source, bits, scale_bytes, super_bytes=0)
# set high_bits = bits - (4 if bits >= 4 else 2)
struct {{ w }}_Group { low: vec4u, high: vec2u, scales: u32, supers: u32 }

fn {{ w }}_load(row: u32, group: u32) -> {{ w }}_Group {
    var g = {{ w }}_Group();
    # if bits >= 4
    g.low = {{ w }}[{{ row_start(source.plane("nibbles"), 16) }} + group];
    # else
    g.low.x = {{ item(w, source, "pairs", "group * 2u", 4) }};
    g.low.y = {{ item(w, source, "pairs", "group * 2u + 1u", 4) }};
    # endif
    # for word in range(high_bits)
    g.high[{{ word }}] = {{ item(w, source, "high", "group * %du + %du" % (high_bits, word), 4) }};
    # endfor
    g.scales = {{ item(w, source, "scales", "group", scale_bytes) }};
    # if super_bytes
    g.supers = {{ item(w, source, "supers", "group / 8u", super_bytes) }};
    # endif
    return g;
}
# endmacro

{# Quad `i`'s fields of `width` bits from the vector `words`, one in each byte. #}
{% macro fields(words, i, width) -%}
(({{ words }}[{{ i * width // 8 }}] >> {{ i * width % 8 }}u) & {{ "0x%08X" % (0x01010101 * (2 ** width - 1)) }}u)
{%- endmacro %}

{% macro quad(g, i, bits, zero) -%}
{% set low_bits = 4 if bits >= 4 else 2 -%}
{% if bits == 4 -%}
byte_nibbles({{ g }}.low[{{ i // 2 }}], {{ i % 2 * 4 }}u, {{ zero }}.0)
{%- else -%}
bytes({{ fields(g ~ ".low", i, low_bits) }}
{%- if bits > low_bits %} | ({{ fields(g ~ ".high", i, bits - low_bits) }} << {{ low_bits }}u){% endif %}, {{ zero }}.0)
{%- endif %}
{%- endmacro %}

{% macro iq4_quad(g, i) %}iq4_levels({{ fields(g ~ ".low", i, 4) }}){% endmacro %}

{# weight = (q - zero) * d #}
# macro centered(w, source, bits)
{{ declare(w, source, bits, 2) }}
fn {{ w }}_terms(g: {{ w }}_Group) -> Terms { return scaled_by(unpack_scales(g.scales).x); }
# endmacro

{# weight = q * d + m #}
# macro shifted(w, source, bits)
{{ declare(w, source, bits, 4) }}
fn {{ w }}_terms(g: {{ w }}_Group) -> Terms { return Terms(unpack_scales(g.scales).xx, unpack_scales(g.scales).yy); }
# endmacro

{# weight = q * d * scale - dmin * min #}
# macro k_quant(w, source, bits)
{{ declare(w, source, bits, 2, 4) }}
fn {{ w }}_terms(g: {{ w }}_Group) -> Terms {
    let products = unpack_scales(g.supers) * bytes(g.scales, 0.0).xy;
    return Terms(products.xx, -products.yy);
}
# endmacro

{# weight = (q - zero) * d * scale, with a signed scale for a group, or for each half of it. #}
# macro centered_k_quant(w, source, bits, scales=2)
{{ declare(w, source, bits, scales, 2) }}
fn {{ w }}_terms(g: {{ w }}_Group) -> Terms {
    return Terms(unpack_scales(g.supers).x * bytes(g.scales ^ 0x8080u, 128.0).{{ "xy" if scales == 2 else "xx" }}, vec2f());
}
# endmacro
