// Starts the page. Each module takes charge of its own part of index.html.

import "./benchmark.js";
import "./device-check.js";
import "./editor.js";
import "./focus.js";
import "./stored.js";
import { startChat } from "./chat.js";
import { load } from "./session.js";
// After chat.js, so that its handlers for a dragged file run last.
import "./add-model.js";

startChat();
load();
