// Rounds a product's input for matmul_int8 or matmul_units, after the RMS norm if there is one. A workgroup takes a row,
// and a thread one group of it at a time. The results lie group by group, so that a tile's tokens are neighbours.
// For 8 bits each group has a scale, or if `fine`, each half of it. For f16 the row has one, which keeps its largest number in range.
# import "lib/quads.wgsl" as quads
# include "lib/step.wgsl"
{{ quads.reader("x", cols, reads) }}
{{ quads.reader("norm_weight", cols, reads) if eps is not none }}
{{ writes("rounded", "array<vec4u>") }}
{{ writes("scales", "array<vec4f>") }}
{{ quads.packer() }}

const THREADS = {{ threads }}u;
const ROWS = {{ rows }}u;
const GROUPS = {{ cols // GROUP }}u;
const TINY = 1e-30;  // keeps a scale above zero

fn weighted(input: vec4f, quad: u32) -> vec4f {
    return input{% if eps is not none %} * (norm_weight_quad(0u, quad) + {{ norm_offset }}){% endif %};
}

fn largest_of(quad: vec4f) -> f32 { return max(max(quad.x, quad.y), max(quad.z, quad.w)); }
fn largest_of16(a: vec4f, b: vec4f, c: vec4f, d: vec4f) -> f32 { return largest_of(max(max(abs(a), abs(b)), max(abs(c), abs(d)))); }

# if eps is not none or bits == 16
var<workgroup> parts: array<vec2f, THREADS>;

// The row's sum of squares, and its largest magnitude once it is weighted.
fn survey(row: u32, thread: u32) -> vec2f {
    var own = vec2f();
    for (var quad = thread; quad < GROUPS * 8u; quad += THREADS) {
        let input = x_quad(row, quad);
        own = vec2f(own.x + dot(input, input), max(own.y, largest_of(abs(weighted(input, quad)))));
    }
    parts[thread] = own;
    workgroupBarrier();
    var whole = vec2f();
    for (var other = 0u; other < THREADS; other++) { whole = vec2f(whole.x + parts[other].x, max(whole.y, parts[other].y)); }
    return whole;
}
# endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup.x;
    if row >= step.count * {{ rows_per_token }}u { return; }
    {{ "let whole = survey(row, thread);" if eps is not none or bits == 16 }}
    let factor = {{ "1.0" if eps is none else "inverseSqrt(whole.x / %d.0 + %s)" % (cols, eps) }};

    for (var group = thread; group < GROUPS; group += THREADS) {
        # for i in range(8)
        let x{{ i }} = weighted(x_quad(row, group * 8u + {{ i }}u), group * 8u + {{ i }}u);
        # endfor
        let at = group * ROWS + row;
        # if bits == 16
        let scale = max(whole.y, TINY) / 16384.0;
        # for i in range(0, 8, 2)
        rounded[at * 4u + {{ i // 2 }}u] = halves(x{{ i }} / scale, x{{ i + 1 }} / scale);
        # endfor
        if group == 0u { scales[row] = vec4f(scale * factor); }
        # else
        let largest = vec2f(largest_of16(x0, x1, x2, x3), largest_of16(x4, x5, x6, x7));
        let scale = max(max(largest, largest.{{ "xy" if fine else "yx" }}), vec2f(TINY)) / 127.0;
        # for i in range(8)
        let q{{ i }} = round(x{{ i }} / scale[{{ i // 4 }}]);
        # endfor
        rounded[at * 2u] = vec4u({% for i in range(4) %}pack4xI8(vec4i(q{{ i }})), {% endfor %});
        rounded[at * 2u + 1u] = vec4u({% for i in range(4, 8) %}pack4xI8(vec4i(q{{ i }})), {% endfor %});
        // The sum of each half of the group is for weights with an offset. A NaN, which `max` may drop, spoils the scale.
        let sums = vec2f(dot(q0 + q1 + q2 + q3, vec4f(1.0)), dot(q4 + q5 + q6 + q7, vec4f(1.0)));
        scales[at] = vec4f(vec2f(select(sums.x + sums.y, 1.0, abs(sums.x + sums.y) <= 4096.0)), sums) * scale.xyxy * factor;
        # endif
    }
}
