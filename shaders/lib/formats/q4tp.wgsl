{# weight = (nibble - 8) * 2 ** (lo + code * step), with a 5-bit code a group, and lo and step a row. #}
# from "lib/weights.wgsl" import row_start

# macro declare(w, source)
struct {{ w }}_Group { nibbles: vec4u, ladder: u32, codes: vec2u, code_shift: u32 }

fn {{ w }}_load(row: u32, group: u32) -> {{ w }}_Group {
    let byte = {{ row_start(source.plane("codes")) }} + group * 5u / 8u;
    return {{ w }}_Group(
        {{ w }}[{{ row_start(source.plane("nibbles"), 16) }} + group],
        {{ w }}_word({{ row_start(source.plane("ladder")) }}),
        vec2u({{ w }}_word(byte), {{ w }}_word(byte + 1u)),  // a code may straddle two words
        byte % 4u * 8u + group * 5u % 8u,
    );
}

fn {{ w }}_terms(g: {{ w }}_Group) -> Terms {
    let code = ((g.codes.x >> g.code_shift) | ((g.codes.y << 1u) << (31u - g.code_shift))) & 31u;
    let ladder = unpack2x16float(g.ladder);
    return scaled_by(exp2(ladder.x + f32(code) * ladder.y));
}
# endmacro

{% macro quad(g, i) %}nibbles({{ g }}.nibbles[{{ i // 2 }}] >> {{ i % 2 * 16 }}u, 8.0){% endmacro %}
{% macro word(g, i) %}{{ g }}.nibbles[{{ i }}]{% endmacro %}
# set interleaved = true
