{# weight = signed byte * scale, with an f16 scale a group. #}
# from "lib/weights.wgsl" import row_start

# macro declare(w, source)
struct {{ w }}_Group { values0: vec4u, values1: vec4u, scale: u32 }

fn {{ w }}_load(row: u32, group: u32) -> {{ w }}_Group {
    let first = {{ row_start(source.plane("values"), 16) }} + group * 2u;
    let scale = {{ w }}_half({{ row_start(source.plane("scales")) }} + group * 2u);
    return {{ w }}_Group({{ w }}[first], {{ w }}[first + 1u], scale);
}

fn {{ w }}_terms(g: {{ w }}_Group) -> Terms { return scaled_by(unpack_scales(g.scale).x); }
# endmacro

{% macro quad(g, i) %}bytes({{ g }}.values{{ i // 4 }}[{{ i % 4 }}] ^ 0x80808080u, 128.0){% endmacro %}
