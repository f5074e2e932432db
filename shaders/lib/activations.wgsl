// The bound keeps exp() finite: what it gives beyond is up to the GPU.
fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exp(min(-x, 80.0))); }
fn silu(x: f32) -> f32 { return x * sigmoid(x); }

// Through the sigmoid, because tanh() of a large number is not a number on some GPUs.
fn gelu_pytorch_tanh(x: f32) -> f32 { return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)); }

// See the reference for the series.
fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.2316419 * abs(x));
    let series = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))));
    let tail = series * exp(-0.5 * x * x);
    return x * select(1.0 - tail, tail, x < 0.0);
}
