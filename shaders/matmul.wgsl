// Many rows of input times a matrix: prefill, which is bound by arithmetic.
// A workgroup walks along the columns with a tile of tokens and outputs in workgroup memory, each weight dequantized
// once. A thread keeps a block of sums in registers, and fetches the next pass's operands while it computes this one's.
// With too few tiles to occupy a GPU, each is split along the columns too, and matmul_merge adds the splits up.
# import "lib/teams.wgsl" as team
# import "lib/sums.wgsl" as sums
# import "lib/weights.wgsl" as stored
{{ team.declare(tile.teams, gpu) }}
# include "lib/product.wgsl"
# include "lib/tile.wgsl"
# set input_turns = tile.tokens * 8 // tile.teams.threads
# set token_stride = tile.tokens // tile.own_tokens
# set output_stride = tile.outputs // tile.own_outputs

const QUADS = 8u;  // in a pass, which is one group

var<workgroup> inputs: array<vec4f, QUADS * TOKENS>;
var<workgroup> weights: array<vec4f, QUADS * OUTPUTS>;

// Neighbouring threads write one token's quads and read one quad's tokens. The xor avoids bank conflicts in both.
fn input_index(token: u32, quad: u32) -> u32 { return quad * TOKENS + (token ^ (quad % 8u)); }

{# Fetches into registers the operands of the pass that begins at `group`. #}
# macro fetch(segment, group)
    # for turn in range(input_turns)
    next{{ turn }} = x_quad(input_row{{ turn }}, ({{ group }}) * 8u + staged_quad);
    # endfor
    # for w, source in segment.sources
    if staged_side == {{ loop.index0 }}u {
        next_{{ w }} = {{ w }}_load(weight_row, min({{ group }}, GROUPS - 1u));
    }
    # endfor
# endmacro

# macro multiply(quad)
    # for t in range(tile.own_tokens)
    let input{{ t }} = inputs[input_index(own_token, {{ quad }}) + {{ t * token_stride }}u];
    # endfor
    # for o in range(tile.own_outputs)
    let weight{{ o }} = weights[{{ quad }} * OUTPUTS + own_output + {{ o * output_stride }}u];
    # for t in range(tile.own_tokens)
    sum{{ t }}_{{ o }} = add_dot(sum{{ t }}_{{ o }}, input{{ t }}, weight{{ o }});
    # endfor
    # endfor
# endmacro

# for segment in segments
fn segment{{ loop.index0 }}(block: u32, token_block: u32, split: u32, thread: u32, expert_row: u32) {
    let first_token = token_block * TOKENS;
    let last_token = tokens_end(token_block) - 1u;
    if first_token > last_token { return; }

    // This thread's part in filling the tile: a quad of a few tokens, and at most one group of weights.
    let staged_token = thread / QUADS % (THREADS / QUADS);
    let staged_quad = thread % QUADS;
    let staged_output = thread % OUTPUTS;
    let staged_side = select(2u, staged_output / SIDE_ROWS, thread < OUTPUTS);
    # for turn in range(input_turns)
    let input_row{{ turn }} = input_row(min(first_token + staged_token + {{ turn }}u * THREADS / QUADS, last_token));
    # endfor
    let weight_row = expert_row + min(block * SIDE_ROWS + staged_output % SIDE_ROWS, {{ segment.outputs - 1 }}u);
    {{ sums.declare(tile) }}
    {% for turn in range(input_turns) %}var next{{ turn }}: vec4f; {% endfor +%}
    # for w, source in segment.sources
    var next_{{ w }}: {{ w }}_Group;
    # endfor
    {{ fetch(segment, "split * SPLIT_GROUPS") }}

    for (var group = split * SPLIT_GROUPS; group < min((split + 1u) * SPLIT_GROUPS, GROUPS); group++) {
        # for turn in range(input_turns)
        inputs[input_index(staged_token + {{ turn }}u * THREADS / QUADS, staged_quad)] = next{{ turn }};
        # endfor
        # for w, source in segment.sources
        if staged_side == {{ loop.index0 }}u {
            let terms = {{ w }}_terms(next_{{ w }});
            # for i in range(8)
            weights[{{ i }}u * OUTPUTS + staged_output] =
                {{ stored.dequantized(source.format | weight_format, "next_" ~ w, "terms", i) }};
            # endfor
        }
        # endfor
        workgroupBarrier();

        {{ fetch(segment, "group + 1u") }}
        # for quad in range(8)
        { {{ multiply(quad ~ "u") }} }
        # endfor
        workgroupBarrier();
    }

    {{ sums.finish(tile, segment) }}
}
# endfor
