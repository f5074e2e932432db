{# A thread's block of a tile's sums: evenly spaced tokens from `own_token` on, by evenly spaced outputs from `own_output`. #}

# macro declare(tile)
    # set token_stride, output_stride = tile.tokens // tile.own_tokens, tile.outputs // tile.own_outputs
    // Each 32 threads cover 8 outputs by 4 tokens in a zigzag, so that neighbours share the reads of both.
    let own_output = ((thread & 1u) | ((thread >> 1u) & 6u)) + thread / 32u % {{ output_stride // 8 }}u * 8u;
    let own_token = (((thread >> 1u) & 1u) | ((thread >> 3u) & 2u)) + thread / {{ output_stride * 4 }}u % {{ token_stride // 4 }}u * 4u;
    # for t in range(tile.own_tokens)
    {% for o in range(tile.own_outputs) %}var sum{{ t }}_{{ o }} = 0.0; {% endfor +%}
    # endfor
# endmacro

# macro finish(tile, segment)
    # set own_rows = tile.own_outputs // segment.sources | length
    # for t in range(tile.own_tokens)
    # for o in range(own_rows)
    {
        let token = first_token + own_token + {{ t * tile.tokens // tile.own_tokens }}u;
        let row = block * SIDE_ROWS + own_output + {{ o * tile.outputs // tile.own_outputs }}u;
        if token <= last_token && row < {{ segment.outputs }}u {
            finish(output_row(token) * SPLITS + split, {{ segment.column }}u + row, sum{{ t }}_{{ o }}, sum{{ t }}_{{ o + tile.own_outputs - own_rows }});
        }
    }
    # endfor
    # endfor
# endmacro
