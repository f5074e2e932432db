// Dequantizes each row's token from one part of the table. A thread takes one group of weights.
# import "lib/weights.wgsl" as weights
# include "lib/step.wgsl"
{{ weights.shared() }}
{{ weights.bind("table", source, reads) }}
{{ reads("positions", "array<f32>") if learnt_positions }}
{{ reads("segments", "array<f32>") if learnt_positions }}
{{ writes("out", "array<f32>") }}

const COLS = {{ cols }}u;

fn store(row: u32, first: u32, values: vec4f) {
    for (var column = first; column < min(first + 4u, COLS); column++) {
        var value = values[column - first] * {{ scale }};
        # if learnt_positions
        value += segments[column] + positions[step.rows[row].position * COLS + column];
        # endif
        out[row * COLS + column] = value;
    }
}

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let group = id.x;
    let token = step.rows[id.y].token;
    if id.y >= step.count || group * {{ GROUP }}u >= COLS || token < {{ first }}u || token >= {{ stop }}u { return; }
    let g = table_load(token - {{ first }}u, group);
    let terms = table_terms(g);
    # for i in range(8)
    store(id.y, group * {{ GROUP }}u + {{ i * 4 }}u, {{ weights.dequantized(source.format | weight_format, "g", "terms", i) }});
    # endfor
}
