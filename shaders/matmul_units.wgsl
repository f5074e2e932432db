// A tiled product on the GPU's matrix units, which multiply 16 by 16 blocks of f16 numbers into f32 sums. A subgroup
// takes a few such blocks each way. round_rows made the inputs f16. The syntax is Chromium's, and still a draft.
enable f16;
enable chromium_experimental_subgroup_matrix;
# import "lib/teams.wgsl" as team
# import "lib/passes.wgsl" as passes
# import "lib/quads.wgsl" as quads
# import "lib/weights.wgsl" as stored
diagnostic(off, chromium.subgroup_matrix_uniformity);
{{ team.declare(tile.teams, gpu) }}
# include "lib/product.wgsl"
# include "lib/tile.wgsl"
{{ quads.packer() }}
# set sides = biases | length
# set token_blocks, row_blocks = range(tile.own_tokens // 16), range(tile.own_outputs // sides // 16)

// The tile has a line for each token and then for each output. Its one spare place keeps lines in different banks.
const LINE = PASS_GROUPS * 4u + 1u;
// At the end the same memory passes each subgroup's sums to its lanes, a block for each side at a time.
var<workgroup> lines: array<vec4u, max((TOKENS + OUTPUTS) * LINE, TEAMS * {{ sides }}u * 64u)>;

struct Input { {% for i in range(4) %}eight{{ i }}: vec4u, {% endfor %}}

// A group past the last is zeros.
fn load_input(row: u32, group: u32) -> Input {
    if group >= GROUPS { return Input(); }
    let at = (group * {{ input_rows }}u + row) * 4u;
    return Input(x[at], x[at + 1u], x[at + 2u], x[at + 3u]);
}

fn stage_input(token: u32, slot: u32, input: Input) {
    # for i in range(4)
    lines[token * LINE + slot * 4u + {{ i }}u] = input.eight{{ i }};
    # endfor
}

# macro stage_weights(format)
    # for i in range(4)
    lines[(TOKENS + output) * LINE + slot * 4u + {{ i }}u] = halves(
        {{ stored.dequantized(format | weight_format, "g", "terms", 2 * i) }},
        {{ stored.dequantized(format | weight_format, "g", "terms", 2 * i + 1) }},
    );
    # endfor
# endmacro

fn passed_sum(team: u32, side: u32, item: u32) -> f32 {
    return bitcast<f32>(lines[(team * {{ sides }}u + side) * 64u + item / 4u][item % 4u]);
}

# for segment in segments
fn segment{{ loop.index0 }}(block: u32, token_block: u32, split: u32, thread: u32, expert_row: u32) {
    let first_token = token_block * TOKENS;
    let last_token = tokens_end(token_block) - 1u;
    if first_token > last_token { return; }
    let team = thread / LANES;
    let own_token = team % {{ tile.tokens // tile.own_tokens }}u * {{ tile.own_tokens }}u;
    let own_row = team / {{ tile.tokens // tile.own_tokens }}u * {{ tile.own_outputs // sides }}u;
    # for t in token_blocks
    # for r in row_blocks
    {% for side in range(sides) %}var sums{{ t }}_{{ r }}_{{ side }} = subgroup_matrix_result<f32, 16, 16>(); {% endfor +%}
    # endfor
    # endfor

    # call passes.each_group(tile, segment, stage_weights)
        # for half in (0, 1)
        {
            let column = slot * 4u + {{ half * 2 }}u;
            # for t in token_blocks
            let inputs{{ t }} = subgroupMatrixLoad<subgroup_matrix_left<f16, 16, 16>, row_major>(&lines, (own_token + {{ t * 16 }}u) * LINE + column, LINE);
            # endfor
            # for side in range(sides)
            # for r in row_blocks
            {
                let line = TOKENS + {{ side }}u * SIDE_ROWS + own_row + {{ r * 16 }}u;
                let weights = subgroupMatrixLoad<subgroup_matrix_right<f16, 16, 16>, col_major>(&lines, line * LINE + column, LINE);
                # for t in token_blocks
                sums{{ t }}_{{ r }}_{{ side }} = subgroupMatrixMultiplyAccumulate(inputs{{ t }}, weights, sums{{ t }}_{{ r }}_{{ side }});
                # endfor
            }
            # endfor
            # endfor
        }
        # endfor
    # endcall

    # for t in token_blocks
    # for r in row_blocks
    workgroupBarrier();
    # for side in range(sides)
    subgroupMatrixStore<row_major>(&lines, (team * {{ sides }}u + {{ side }}u) * 64u, sums{{ t }}_{{ r }}_{{ side }}, 4u);
    # endfor
    workgroupBarrier();
    for (var item = thread % LANES; item < 256u; item += LANES) {
        let token = first_token + own_token + {{ t * 16 }}u + item / 16u;
        let row = block * SIDE_ROWS + own_row + {{ r * 16 }}u + item % 16u;
        if token <= last_token && row < {{ segment.outputs }}u {
            let sums = vec2f(passed_sum(team, 0u, item), passed_sum(team, {{ sides - 1 }}u, item)) * x_scales[input_row(token)].x;
            finish(output_row(token) * SPLITS + split, {{ segment.column }}u + row, sums.x, sums.y);
        }
    }
    # endfor
    # endfor
}
# endfor
