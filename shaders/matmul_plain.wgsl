// The product for software adapters, where a barrier costs more than the arithmetic it would save.
// Each thread alone multiplies a few tokens by a few rows of weights.
# import "lib/teams.wgsl" as team
# import "lib/weights.wgsl" as weights
{{ team.declare(tile.teams, gpu) }}
# include "lib/product.wgsl"
# set sides = biases | length
# set own_rows = tile.own_outputs // sides

alias Sums = vec{{ tile.own_outputs }}f;

# for segment in segments
fn segment{{ loop.index0 }}(block: u32, token_block: u32, split: u32, thread: u32, expert_row: u32) {
    let first_row = (block * THREADS + thread) * {{ own_rows }}u;
    let first_token = token_block * {{ tile.tokens }}u;
    let count = tokens_end(token_block);
    if first_token >= count || first_row >= {{ segment.outputs }}u { return; }
    let tokens = min(count - first_token, {{ tile.tokens }}u);
    {% for t in range(tile.tokens) %}let input_row{{ t }} = input_row(first_token + min({{ t }}u, tokens - 1u)); {% endfor +%}

    {% for t in range(tile.tokens) %}var sums{{ t }} = Sums(); {% endfor +%}
    var squares = 0.0;
    for (var group = 0u; group < GROUPS; group++) {
        # for w, source in segment.sources
        # for r in range(own_rows)
        let {{ w }}_{{ r }} = {{ w }}_load(expert_row + min(first_row + {{ r }}u, {{ segment.outputs - 1 }}u), group);
        let {{ w }}_{{ r }}_terms = {{ w }}_terms({{ w }}_{{ r }});
        # endfor
        # endfor
        # for i in range(8)
        {
            let quad = group * 8u + {{ i }}u;
            let rows = mat{{ tile.own_outputs }}x4f(
                # for w, source in segment.sources
                # for r in range(own_rows)
                {{ weights.dequantized(source.format | weight_format, "%s_%d" % (w, r), "%s_%d_terms" % (w, r), i) }},
                # endfor
                # endfor
            );
            # for t in range(tile.tokens)
            let input{{ t }} = x_quad(input_row{{ t }}, quad);
            sums{{ t }} += weighted(input{{ t }}, quad) * rows;
            # endfor
            squares += dot(input0, input0);  // only a product of one token has a fused norm
        }
        # endfor
    }

    var sums = array({% for t in range(tile.tokens) %}sums{{ t }} * norm_factor(squares), {% endfor %});
    for (var t = 0u; t < tokens; t++) {
        for (var r = 0u; r < min({{ own_rows }}u, {{ segment.outputs }}u - first_row); r++) {
            finish(output_row(first_token + t), {{ segment.column }}u + first_row + r, sums[t][r], sums[t][r + {{ (sides - 1) * own_rows }}u]);
        }
    }
}
# endfor
