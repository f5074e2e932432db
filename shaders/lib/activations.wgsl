// The bound keeps exp() finite, because WGSL does not define what an overflow gives.
fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exp(min(-x, 80.0))); }
fn silu(x: f32) -> f32 { return x * sigmoid(x); }

// Written with the sigmoid, because tanh() of a large number is NaN on some GPUs.
fn gelu_pytorch_tanh(x: f32) -> f32 { return x * sigmoid({{ GELU_TANH[0] }} * (x + {{ GELU_TANH[1] }} * x * x * x)); }

// WGSL has no erf, so this is the same series as in pyweb/nn/ops/activations.py.
# set p, a, b, c, d, e = GELU_SERIES
fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + {{ p }} * abs(x));
    let series = t * ({{ a }} + t * ({{ b }} + t * ({{ c }} + t * ({{ d }} + t * {{ e }}))));
    let tail = series * exp(-0.5 * x * x);
    return x * select(1.0 - tail, tail, x < 0.0);
}
