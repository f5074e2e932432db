{# Half-precision weights, of any width. A last group may run into the next row, where the input is zero. #}
# from "lib/weights.wgsl" import row_start

# macro declare(w, source)
# set plane = source.plane("values")
struct {{ w }}_Group { values0: vec4u, values1: vec4u, values2: vec4u, values3: vec4u }

fn {{ w }}_octet(byte: u32) -> vec4u {
    # if plane.row_bytes % 16 == 0
    return {{ w }}[byte / 16u];
    # else
    return vec4u(
        # for pair in range(4)
        {{ w }}_half(byte + {{ pair * 4 }}u) | ({{ w }}_half(byte + {{ pair * 4 + 2 }}u) << 16u),
        # endfor
    );
    # endif
}

fn {{ w }}_load(row: u32, group: u32) -> {{ w }}_Group {
    let byte = {{ row_start(plane) }} + group * 64u;
    return {{ w }}_Group({% for i in range(4) %}{{ w }}_octet(byte + {{ i * 16 }}u), {% endfor %});
}

fn {{ w }}_scale(g: {{ w }}_Group) -> f32 { return 1.0; }
# endmacro

{% macro quad(g, i) -%}
{% set words = g ~ ".values" ~ i // 2 -%}
vec4f(unpack2x16float({{ words }}[{{ i % 2 * 2 }}]), unpack2x16float({{ words }}[{{ i % 2 * 2 + 1 }}]))
{%- endmacro %}
