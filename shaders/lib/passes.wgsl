{#
The loop of a product over rounded inputs. Each pass puts a few groups of the tile's tokens and weights in workgroup
memory, and runs the caller's block for each of them, given its slot there. The next pass is fetched meanwhile.
The kernel defines `Input`, `load_input(row, group)`, `stage_input(token, slot, input)` and the macro `stage_weights`.
#}
# macro each_group(tile, segment, stage_weights)
    # set input_turns = range(0, tile.groups, tile.teams.threads // tile.tokens)
    # set weight_turns = range(0, tile.groups, tile.teams.threads // tile.outputs)
    # macro fetch(first)
    # for turn in input_turns
    if input_slot + {{ turn }}u < PASS_GROUPS { next{{ turn }} = load_input(staged_row, {{ first }} + input_slot + {{ turn }}u); }
    # endfor
    # for w, source in segment.sources
    if staged_side == {{ loop.index0 }}u {
        # for turn in weight_turns
        next_{{ w }}_{{ turn }} = {{ w }}_load(weight_row, min({{ first }} + weight_slot + {{ turn }}u, GROUPS - 1u));
        # endfor
    }
    # endfor
    # endmacro

    // If there are more threads than groups to stage, the first threads take the inputs and the last the weights.
    let staged_row = input_row(min(first_token + thread % TOKENS, last_token));
    let input_slot = thread / TOKENS;
    let weight_slot = (THREADS - 1u - thread) / OUTPUTS;
    let staged_side = select(2u, thread % OUTPUTS / SIDE_ROWS, weight_slot < PASS_GROUPS);
    let weight_row = expert_row + min(block * SIDE_ROWS + thread % SIDE_ROWS, {{ segment.outputs - 1 }}u);
    {% for turn in input_turns %}var next{{ turn }}: Input; {% endfor +%}
    # for w, source in segment.sources
    {% for turn in weight_turns %}var next_{{ w }}_{{ turn }}: {{ w }}_Group; {% endfor +%}
    # endfor
    {{ fetch("split * SPLIT_GROUPS") }}

    for (var group = split * SPLIT_GROUPS; group < min((split + 1u) * SPLIT_GROUPS, GROUPS); group += PASS_GROUPS) {
        # for turn in input_turns
        if input_slot + {{ turn }}u < PASS_GROUPS { stage_input(thread % TOKENS, input_slot + {{ turn }}u, next{{ turn }}); }
        # endfor
        # for w, source in segment.sources
        if staged_side == {{ loop.index0 }}u {
            # for turn in weight_turns
            {
                let g = next_{{ w }}_{{ turn }};
                let terms = {{ w }}_terms(g);
                let output = thread % OUTPUTS;
                let slot = weight_slot + {{ turn }}u;
                {{ stage_weights(source.format) }}
            }
            # endfor
        }
        # endfor
        workgroupBarrier();

        {{ fetch("group + PASS_GROUPS") }}
        # for slot in range(tile.groups)
        {
            let slot = {{ slot }}u;
            {{ caller() }}
        }
        # endfor
        workgroupBarrier();
    }
# endmacro
