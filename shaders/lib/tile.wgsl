// What the tiled products share. A workgroup takes TOKENS tokens by OUTPUTS rows of weights, and one split of the columns.
const TOKENS = {{ tile.tokens }}u;
const OUTPUTS = {{ tile.outputs }}u;
const SIDE_ROWS = OUTPUTS / {{ biases | length }}u;
const PASS_GROUPS = {{ tile.groups }}u;
const SPLITS = {{ tile.splits }}u;
const SPLIT_GROUPS = (GROUPS + SPLITS * PASS_GROUPS - 1u) / (SPLITS * PASS_GROUPS) * PASS_GROUPS;
