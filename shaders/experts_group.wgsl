// Sorts a step's choices into tiles of one expert each, so that a product reads the expert's weights once for a tile.
// It is a counting sort in one workgroup. The order inside an expert varies from run to run, and changes no result.
# include "lib/choices.wgsl"
{{ reads("choices", "array<Choice>") }}
{{ writes("tiles", "array<Tile>") }}

const THREADS = 256u;
const EXPERTS = {{ experts }}u;
const TOKENS = {{ tile_tokens }}u;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
// Where each expert's next choice goes, counting all the places of all the tiles.
var<workgroup> places: array<atomic<u32>, EXPERTS>;

fn tiles_before(expert: u32) -> u32 {
    var sum = 0u;
    for (var other = 0u; other < expert; other++) { sum += (atomicLoad(&counts[other]) + TOKENS - 1u) / TOKENS; }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    for (var expert = thread; expert < EXPERTS; expert += THREADS) { atomicStore(&counts[expert], 0u); }
    workgroupBarrier();
    for (var choice = thread; choice < {{ choices }}u; choice += THREADS) {
        let expert = choices[choice].expert;
        if expert < EXPERTS { atomicAdd(&counts[expert], 1u); }
    }
    workgroupBarrier();

    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let first = tiles_before(expert);
        let count = atomicLoad(&counts[expert]);
        atomicStore(&places[expert], first * TOKENS);
        for (var i = 0u; i * TOKENS < count; i++) {
            tiles[first + i].expert = expert;
            tiles[first + i].count = min(count - i * TOKENS, TOKENS);
        }
    }
    for (var unused = tiles_before(EXPERTS) + thread; unused < {{ tiles }}u; unused += THREADS) { tiles[unused].expert = NO_EXPERT; }
    workgroupBarrier();

    for (var choice = thread; choice < {{ choices }}u; choice += THREADS) {
        let expert = choices[choice].expert;
        if expert < EXPERTS {
            let place = atomicAdd(&places[expert], 1u);
            tiles[place / TOKENS].choices[place % TOKENS] = choice;
        }
    }
}
