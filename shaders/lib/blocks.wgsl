{#
GGUF's 4-, 5- and 6-bit formats, as a pack stores them. Masking a word of `nibbles`, and of `high` for the bits above
those, leaves a quad with one weight in each byte. A format adds its `scales`, and for K-quants the `supers` of 8 groups.
#}
# from "lib/weights.wgsl" import row_start

# macro declare(w, source, bits, scale_bytes, super_bytes=0)
struct {{ w }}_Group { nibbles: vec4u, high: vec2u, scales: u32, supers: u32 }

fn {{ w }}_load(row: u32, group: u32) -> {{ w }}_Group {
    var g = {{ w }}_Group();
    g.nibbles = {{ w }}[{{ row_start(source.plane("nibbles"), 16) }} + group];
    # for word in range(bits - 4)
    g.high[{{ word }}] = {{ w }}_word({{ row_start(source.plane("high")) }} + (group * {{ bits - 4 }}u + {{ word }}u) * 4u);
    # endfor
    g.scales = {{ w }}_{{ "half" if scale_bytes == 2 else "word" }}({{ row_start(source.plane("scales")) }} + group * {{ scale_bytes }}u);
    # if super_bytes
    g.supers = {{ w }}_{{ "half" if super_bytes == 2 else "word" }}({{ row_start(source.plane("supers")) }} + group / 8u * {{ super_bytes }}u);
    # endif
    return g;
}
# endmacro

{% macro quad(g, i, bits, zero) -%}
bytes((({{ g }}.nibbles[{{ i // 2 }}] >> {{ i % 2 * 4 }}u) & 0x0F0F0F0Fu)
{%- if bits == 5 %} | ((({{ g }}.high.x >> {{ i }}u) << 4u) & 0x10101010u){% endif %}
{%- if bits == 6 %} | ((({{ g }}.high[{{ i // 4 }}] >> {{ i % 4 * 2 }}u) << 4u) & 0x30303030u){% endif %}, {{ zero }}.0)
{%- endmacro %}

{# weight = (q - zero) * d #}
# macro centered(w, source, bits)
{{ declare(w, source, bits, 2) }}
fn {{ w }}_terms(g: {{ w }}_Group) -> Terms { return scaled_by(unpack2x16float(g.scales).x); }
# endmacro

{# weight = q * d + m #}
# macro shifted(w, source, bits)
{{ declare(w, source, bits, 4) }}
fn {{ w }}_terms(g: {{ w }}_Group) -> Terms { return Terms(unpack2x16float(g.scales).xx, unpack2x16float(g.scales).y); }
# endmacro

{# weight = q * d * scale - dmin * min #}
# macro k_quant(w, source, bits)
{{ declare(w, source, bits, 2, 4) }}
fn {{ w }}_terms(g: {{ w }}_Group) -> Terms {
    let products = unpack2x16float(g.supers) * bytes(g.scales, 0.0).xy;
    return Terms(products.xx, -products.y);
}
# endmacro
