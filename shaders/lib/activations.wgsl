// The bound keeps exp() finite: what it gives beyond is up to the GPU.
fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exp(min(-x, 80.0))); }
fn silu(x: f32) -> f32 { return x * sigmoid(x); }
