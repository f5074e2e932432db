{#
A quad is four neighbouring floats. This binds `name`, a matrix with `cols` columns, and defines `name_quad(row, quad)`,
which reads zeros past the end of a row.
#}
# macro reader(name, cols, reads)
# if cols % 4 == 0
{{ reads(name, "array<vec4f>") }}

fn {{ name }}_quad(row: u32, quad: u32) -> vec4f {
    const QUADS = {{ cols // 4 }}u;
    return select(vec4f(), {{ name }}[row * QUADS + min(quad, QUADS - 1u)], quad < QUADS);
}
# else
{{ reads(name, "array<f32>") }}

fn {{ name }}_quad(row: u32, quad: u32) -> vec4f {
    let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let at = row * {{ cols }}u + min(columns, vec4u({{ cols - 1 }}u));
    let values = vec4f({{ name }}[at.x], {{ name }}[at.y], {{ name }}[at.z], {{ name }}[at.w]);
    return select(vec4f(), values, columns < vec4u({{ cols }}u));
}
# endif
# endmacro

{# Defines `halves(a, b)`: two quads as eight f16 numbers. #}
# macro packer()
fn halves(a: vec4f, b: vec4f) -> vec4u {
    return vec4u(pack2x16float(a.xy), pack2x16float(a.zw), pack2x16float(b.xy), pack2x16float(b.zw));
}
# endmacro
