// A product's epilogue: adds the bias, applies the activation, adds the residual and stores the result.
# include "lib/activations.wgsl"
# for has_bias in biases
{{ reads("bias" ~ loop.index0, "array<f32>") if has_bias }}
# endfor
{{ reads("residual", "array<f32>") if residual }}
{{ writes("out", "array<f32>") }}

// In a gated product, `sum` is the gate's and `up` the up projection's. Other products ignore `up`.
fn finish(token: u32, column: u32, sum: f32, up: f32) {
    let at = token * {{ outputs }}u + column;
    var value = {{ activation or "" }}(sum{{ " + bias0[column]" if biases[0] }});
    # if biases | length == 2
    value *= up{{ " + bias1[column]" if biases[1] }};
    # endif
    out[at] = value{{ " + residual[at]" if residual }};
}
