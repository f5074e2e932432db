// What the product kernels share: their inputs, and their entry point.
# import "lib/quads.wgsl" as quads
# import "lib/weights.wgsl" as weights
# include "lib/epilogue.wgsl"

const COLS = {{ cols }}u;
const GROUPS = {{ (cols + GROUP - 1) // GROUP }}u;

{{ weights.shared() }}
# for segment in segments
# for w, source in segment.sources
{{ weights.bind(w, source, reads) }}
# endfor
# endfor
# if tile.bits == 32
{{ quads.reader("x", cols, reads) }}
# else
{{ reads("x", "array<vec4u>") }}
{{ reads("x_scales", "array<vec4f>") }}
# endif
# if eps is not none
{{ quads.reader("norm_weight", cols, reads) }}

// A fused RMS norm multiplies the input by its weight, and divides the finished sums by the root mean square.
fn weighted(input: vec4f, quad: u32) -> vec4f { return input * (norm_weight_quad(0u, quad) + {{ norm_offset }}); }
fn norm_factor(squares: f32) -> f32 { return inverseSqrt(squares / f32(COLS) + {{ eps }}); }
# else
fn weighted(input: vec4f, quad: u32) -> vec4f { return input; }
fn norm_factor(squares: f32) -> f32 { return 1.0; }
# endif

// A product numbers its tokens tile by tile. They are the step's rows, or for experts, the choices that rows made.
# if not choices_per_input
{% if tile.tokens > 1 %}{% include "lib/step.wgsl" %}{% endif +%}
fn tokens_end(token_block: u32) -> u32 { return {{ "step.count" if tile.tokens > 1 else "1u" }}; }
fn output_row(token: u32) -> u32 { return {{ "token" if tile.tokens > 1 else "0u" }}; }
# elif tile.tokens == 1
# include "lib/choices.wgsl"
{{ reads("tiles", "array<Choice>") }}
fn tokens_end(token_block: u32) -> u32 { return token_block + 1u; }
fn output_row(token: u32) -> u32 { return token; }
# else
# set tile_tokens = tile.tokens
# include "lib/choices.wgsl"
{{ reads("tiles", "array<Tile>") }}
fn tokens_end(token_block: u32) -> u32 { return token_block * {{ tile.tokens }}u + tiles[token_block].count; }
fn output_row(token: u32) -> u32 { return tiles[token / {{ tile.tokens }}u].choices[token % {{ tile.tokens }}u]; }
# endif
fn input_row(token: u32) -> u32 { return output_row(token) / {{ choices_per_input or 1 }}u; }

// Written as four fused multiply-adds, because `sum + dot(a, b)` takes five operations.
fn add_dot(sum: f32, a: vec4f, b: vec4f) -> f32 { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Each segment has its own copy of the kernel, since each may have its own weight format.
// `expert_row` is where the weights of the tile's expert begin in the segment.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, place: Place) {
    let thread = {{ team.thread(tile.teams) }};
    # if choices_per_input
    let expert = tiles[workgroup_id.y].expert;
    # for segment in segments
    if expert >= {{ segment.experts.start }}u && expert < {{ segment.experts.stop }}u {
        segment{{ loop.index0 }}(workgroup_id.x, workgroup_id.y, 0u, thread, (expert - {{ segment.experts.start }}u) * {{ segment.outputs }}u);
    }
    # endfor
    # else
    # for segment in segments | reverse
    {{ "else " if not loop.first }}if workgroup_id.x >= {{ segment.first_workgroup }}u {
        segment{{ loop.revindex0 }}(workgroup_id.x - {{ segment.first_workgroup }}u, workgroup_id.y, workgroup_id.z, thread, 0u);
    }
    # endfor
    # endif
}
