// What becomes of a product's finished sum.
# include "lib/activations.wgsl"
# for has_bias in biases
{{ reads("bias" ~ loop.index0, "array<f32>") if has_bias }}
# endfor
{{ reads("residual", "array<f32>") if residual }}
{{ writes("out", "array<f32>") }}

// `sum` and `up` are the two sides of a gated product. Any other has one side, and gives it twice.
fn finish(token: u32, column: u32, sum: f32, up: f32) {
    let at = token * {{ outputs }}u + column;
    var value = {{ activation or "" }}(sum{{ " + bias0[column]" if biases[0] }});
    # if biases | length == 2
    value *= up{{ " + bias1[column]" if biases[1] }};
    # endif
    out[at] = value{{ " + residual[at]" if residual }};
}
