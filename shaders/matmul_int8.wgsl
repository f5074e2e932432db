// A tiled product of inputs that round_rows made 8-bit integers. The weights' own integers go into `dot4I8Packed`
// unchanged, and each group's sum is then multiplied by the two scales.
# import "lib/teams.wgsl" as team
# import "lib/passes.wgsl" as passes
# import "lib/sums.wgsl" as sums
# import "lib/weights.wgsl" as stored
{{ team.declare(tile.teams, gpu) }}
# include "lib/product.wgsl"
# include "lib/tile.wgsl"
{{ stored.packed() }}
# set formats = []
# for segment in segments
{% for w, source in segment.sources %}{{ formats.append(source.format | weight_format) or "" }}{% endfor +%}
# endfor
# set has_offset = formats | selectattr("has_offset", "defined") | list
# set has_halves = fine_inputs or formats | selectattr("has_halves", "defined") | list
# set plain = not (has_offset or has_halves)

// For an input: its scales, then its scaled sums. For weights: their scales, then their offsets. With `has_halves` there
// is one of each for each half of the group.
alias Scales = {{ "f32" if plain else "vec4f" if has_halves else "vec2f" }};
struct Input { low: vec4u, high: vec4u, scales: vec4f }

var<workgroup> inputs: array<vec4u, PASS_GROUPS * 2u * TOKENS>;
var<workgroup> weights: array<vec4u, PASS_GROUPS * 2u * OUTPUTS>;
var<workgroup> input_scales: array<Scales, PASS_GROUPS * TOKENS>;
var<workgroup> weight_scales: array<Scales, PASS_GROUPS * OUTPUTS>;

// A group past the last has scales of zero.
fn load_input(row: u32, group: u32) -> Input {
    let at = min(group, GROUPS - 1u) * {{ input_rows }}u + row;
    return Input(x[at * 2u], x[at * 2u + 1u], select(vec4f(), x_scales[at], group < GROUPS));
}

fn stage_input(token: u32, slot: u32, input: Input) {
    inputs[slot * 2u * TOKENS + token] = input.low;
    inputs[(slot * 2u + 1u) * TOKENS + token] = input.high;
    let s = input.scales;
    input_scales[slot * TOKENS + token] = {{ "s.x" if plain else "s" if has_halves else "vec2f(s.x, s.z + s.w)" }};
}

# macro stage_weights(format)
    # for half in (0, 1)
    weights[(slot * 2u + {{ half }}u) * OUTPUTS + output] = vec4u(
        # for i in range(4)
        packed_{{ (format | weight_format).quad("g", half * 4 + i) }},
        # endfor
    );
    # endfor
    weight_scales[slot * OUTPUTS + output] =
        {{ "terms.scales.x" if plain else "vec4f(terms.scales, terms.offsets)" if has_halves else "vec2f(terms.scales.x, terms.offsets.x)" }};
# endmacro

fn add_dot16(sum: i32, a: vec4u, b: vec4u) -> i32 {
    return sum{% for k in "xyzw" %} + dot4I8Packed(a.{{ k }}, b.{{ k }}){% endfor %};
}

fn add_group(sum: f32, a0: vec4u, a1: vec4u, a: Scales, b0: vec4u, b1: vec4u, b: Scales) -> f32 {
    # if plain
    return fma(f32(add_dot16(add_dot16(0, a0, b0), a1, b1)), a * b, sum);
    # elif has_halves
    let scales = a.xy * b.xy;
    return sum + f32(add_dot16(0, a0, b0)) * scales.x + f32(add_dot16(0, a1, b1)) * scales.y{{ " + a.z * b.z + a.w * b.w" if has_offset }};
    # else
    return sum + f32(add_dot16(add_dot16(0, a0, b0), a1, b1)) * (a.x * b.x) + a.y * b.y;
    # endif
}

# for segment in segments
fn segment{{ loop.index0 }}(block: u32, token_block: u32, split: u32, thread: u32, expert_row: u32) {
    let first_token = token_block * TOKENS;
    let last_token = tokens_end(token_block) - 1u;
    if first_token > last_token { return; }
    {{ sums.declare(tile) }}

    # call passes.each_group(tile, segment, stage_weights)
        # for t in range(tile.own_tokens)
        let token{{ t }} = own_token + {{ t * tile.tokens // tile.own_tokens }}u;
        let low{{ t }} = inputs[slot * 2u * TOKENS + token{{ t }}];
        let high{{ t }} = inputs[(slot * 2u + 1u) * TOKENS + token{{ t }}];
        let scales{{ t }} = input_scales[slot * TOKENS + token{{ t }}];
        # endfor
        # for o in range(tile.own_outputs)
        {
            let output = own_output + {{ o * tile.outputs // tile.own_outputs }}u;
            let low = weights[slot * 2u * OUTPUTS + output];
            let high = weights[(slot * 2u + 1u) * OUTPUTS + output];
            let scales = weight_scales[slot * OUTPUTS + output];
            # for t in range(tile.own_tokens)
            sum{{ t }}_{{ o }} = add_group(sum{{ t }}_{{ o }}, low{{ t }}, high{{ t }}, scales{{ t }}, low, high, scales);
            # endfor
        }
        # endfor
    # endcall
    {{ sums.finish(tile, segment) }}
}
# endfor
