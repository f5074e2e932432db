// Starts the page. Each module takes charge of its own part of index.html.

import "./benchmark.js";
import "./editor.js";
import "./focus.js";
import "./stored.js";
import { startChat } from "./chat.js";
import { load } from "./session.js";

startChat();
load();
