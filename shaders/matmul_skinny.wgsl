// A few rows of input times a matrix: batched decoding, drafts and short prompts.
// It is laid out as matvec is. The workgroup copies part of a few tokens' inputs to workgroup memory, a team takes a few
// rows of weights, and each lane one group of those rows at a time. A weight is dequantized once for all the tokens.
# import "lib/teams.wgsl" as team
# import "lib/weights.wgsl" as stored
{{ team.declare(tile.teams, gpu) }}
# include "lib/product.wgsl"
# set sides = biases | length
# set own_rows = tile.own_outputs // sides
# set turns = range(0, tile.tokens * tile.teams.lanes * 8, tile.teams.threads)
# set tokens_at_once = [tile.teams.lanes // own_rows, tile.tokens] | min

const TOKENS = {{ tile.tokens }}u;
const QUADS = LANES * 8u;  // of each token, in one pass
alias Sums = vec{{ tile.own_outputs }}f;

// A group's eight quads take nine places, so that neighbouring lanes read from different banks.
var<workgroup> staged: array<vec4f, TOKENS * LANES * 9u>;
{{ team.sum("team_sums", "Sums", tile.teams) }}
# if eps is not none
// Eight teams stage each token, and each leaves its part of the token's sum of squares here.
var<workgroup> squares: array<f32, TOKENS * 8u>;
{{ team.sum("team_sum", "f32", tile.teams) }}
# endif

fn sum_of_squares(token: u32) -> f32 {
    return 0.0{% for i in range(8) if eps is not none %} + squares[token * 8u + {{ i }}u]{% endfor %};
}

# macro load(segment, declaration, first_group)
    # for w, source in segment.sources
    # for r in range(own_rows)
    {{ declaration }} next_{{ w }}_{{ r }} = {{ w }}_load(expert_row + min(first_row + {{ r }}u, {{ segment.outputs - 1 }}u), min({{ first_group }} + lane, GROUPS - 1u));
    # endfor
    # endfor
# endmacro

# for segment in segments
fn segment{{ loop.index0 }}(block: u32, token_block: u32, split: u32, thread: u32, expert_row: u32) {
    let first_token = token_block * TOKENS;
    let count = tokens_end(token_block);
    if first_token >= count { return; }
    let lane = thread % LANES;
    let first_row = (block * TEAMS + thread / LANES) * {{ own_rows }}u;
    {% for t in range(tile.tokens) %}var sums{{ t }} = Sums(); {% endfor +%}
    {% for turn in turns %}var squares{{ turn }} = 0.0; {% endfor +%}
    {{ load(segment, "var", "0u") }}

    for (var first_group = 0u; first_group < GROUPS; first_group += LANES) {
        # for turn in turns
        let input{{ turn }} = x_quad(input_row(min(first_token + (thread + {{ turn }}u) / QUADS, count - 1u)), first_group * 8u + (thread + {{ turn }}u) % QUADS);
        # endfor
        if first_group > 0u { workgroupBarrier(); }
        # for turn in turns
        if thread + {{ turn }}u < TOKENS * QUADS {
            let item = thread + {{ turn }}u;
            staged[item + item / 8u] = weighted(input{{ turn }}, first_group * 8u + item % QUADS);
            squares{{ turn }} += dot(input{{ turn }}, input{{ turn }});
        }
        # endfor
        workgroupBarrier();

        # for w, source in segment.sources
        # for r in range(own_rows)
        let {{ w }}_{{ r }} = next_{{ w }}_{{ r }};
        let {{ w }}_{{ r }}_terms = {{ w }}_terms({{ w }}_{{ r }});
        # endfor
        # endfor
        // The next pass's weights are loaded now, so that their latency passes during the arithmetic.
        if first_group + LANES < GROUPS { {{ load(segment, "", "first_group + LANES") }} }

        # for i in range(8)
        {
            # for w, source in segment.sources
            # set side = loop.index0
            # for r in range(own_rows)
            let weight{{ side * own_rows + r }} = {{ stored.dequantized(source.format | weight_format, "%s_%d" % (w, r), "%s_%d_terms" % (w, r), i) }};
            # endfor
            # endfor
            # for t in range(tile.tokens)
            let x{{ t }} = staged[({{ t }}u * LANES + lane) * 9u + {{ i }}u];
            sums{{ t }} = Sums({% for o in range(tile.own_outputs) %}add_dot(sums{{ t }}[{{ o }}], weight{{ o }}, x{{ t }}), {% endfor %});
            # endfor
        }
        # endfor
    }

    # if eps is not none
    # for turn in turns
    squares{{ turn }} = team_sum(squares{{ turn }}, thread);
    if lane == 0u && thread + {{ turn }}u < TOKENS * QUADS { squares[(thread + {{ turn }}u) / LANES] = squares{{ turn }}; }
    # endfor
    workgroupBarrier();
    # endif

    // Each lane finishes one token of one row, so that the loads of their biases and residuals overlap.
    # for first in range(0, tile.tokens, tokens_at_once)
    {
        let token = {{ first }}u + lane / {{ own_rows }}u;
        let r = lane % {{ own_rows }}u;
        var totals = Sums();
        # for t in range(first, first + tokens_at_once)
        totals = select(totals, team_sums(sums{{ t }}, thread), token == {{ t }}u);
        # endfor
        if token < {{ first + tokens_at_once }}u && first_token + token < count && first_row + r < {{ segment.outputs }}u {
            totals *= norm_factor(sum_of_squares(token));
            finish(output_row(first_token + token), {{ segment.column }}u + first_row + r, totals[r], totals[r + {{ (sides - 1) * own_rows }}u]);
        }
    }
    # endfor
}
# endfor
