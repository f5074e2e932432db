{# Unquantized weights of `size` bytes, of any width. A last group may run into the next row, where the input is zero. #}
# from "lib/weights.wgsl" import row_start

# macro declare(w, source, size)
# set plane = source.plane("values")
struct {{ w }}_Group { {% for i in range(2 * size) %}values{{ i }}: vec4u, {% endfor %}}

fn {{ w }}_words(byte: u32) -> vec4u {
    # if plane.row_bytes % 16 == 0
    return {{ w }}[byte / 16u];
    # else
    return vec4u(
        # for word in range(4)
        {{ w }}_half(byte + {{ word * 4 }}u) | ({{ w }}_half(byte + {{ word * 4 + 2 }}u) << 16u),
        # endfor
    );
    # endif
}

fn {{ w }}_load(row: u32, group: u32) -> {{ w }}_Group {
    let byte = {{ row_start(plane) }} + group * {{ 32 * size }}u;
    return {{ w }}_Group({% for i in range(2 * size) %}{{ w }}_words(byte + {{ i * 16 }}u), {% endfor %});
}

fn {{ w }}_terms(g: {{ w }}_Group) -> Terms { return scaled_by(1.0); }
# endmacro

{# The two words that hold a quad of 2-byte weights. #}
{% macro words(g, i) %}{{ g }}.values{{ i // 2 }}.{{ "zw" if i % 2 else "xy" }}{% endmacro %}
