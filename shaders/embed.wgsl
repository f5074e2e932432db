// Dequantizes each row's token from one part of the table, a group a thread.
# import "lib/weights.wgsl" as weights
# include "lib/step.wgsl"
{{ weights.shared() }}
{{ weights.bind("table", source, reads, weight_format) }}
{{ writes("out", "array<f32>") }}

const COLS = {{ cols }}u;

fn store(row: u32, column: u32, values: vec4f) {
    # for k in range(4)
    if column + {{ k }}u < COLS { out[row * COLS + column + {{ k }}u] = values[{{ k }}]; }
    # endfor
}

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let group = id.x;
    let token = frame.rows[id.y].token;
    if id.y >= frame.count || group * 32u >= COLS || token < {{ first }}u || token >= {{ stop }}u { return; }
    let g = table_load(token - {{ first }}u, group);
    let scale = table_scale(g);
    # for i in range(8)
    store(id.y, group * 32u + {{ i * 4 }}u, {{ weight_format(source.format).quad("g", i) }} * scale * {{ scale }});
    # endfor
}
