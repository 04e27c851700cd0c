// Runs a command in a task, over the API's websocket.

import { element, sessionKey, toBase64 } from "./api.js";
import { Screen } from "./screen.js";

const SCROLLBACK_MAX = 2000;
const ARROWS = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" };
const KEYS = {
  Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b", Delete: "\x1b[3~", PageUp: "\x1b[5~", PageDown: "\x1b[6~",
};

export default function terminal(root) {
  const [form, view, past, present, keyboard, status] =
    ["form", ".output", ".past", ".present", "textarea", "output"].map((part) => root.querySelector(part));
  let socket = null;
  let screen = null;
  let isPainted = true;
  const sendFrame = (frame) => socket?.readyState === WebSocket.OPEN && socket.send(JSON.stringify(frame));
  const type = (text) => sendFrame({ stdin: { data: toBase64(text) } });

  function measure() {
    const cell = present.appendChild(element("span", {}, "0".repeat(100)));
    const width = cell.getBoundingClientRect().width / 100;
    const height = parseFloat(getComputedStyle(view).lineHeight);
    cell.remove();
    return [view.clientHeight / height - 1, present.clientWidth / width].map((cells) => Math.max(2, Math.floor(cells)));
  }

  function fit() {
    screen?.resize(...measure());
    if (screen) sendFrame({ tty_size: { height: screen.rows, width: screen.columns } });
  }

  function paint() {
    past.append(...screen.scrolledOff.splice(0).map((line) => drawn(line)));
    for (let surplus = past.childElementCount - SCROLLBACK_MAX; surplus > 0; surplus--) past.firstChild.remove();
    const cursor = (row) => (screen.showsCursor && row === screen.row ? screen.column : -1);
    present.replaceChildren(...screen.lines.map((line, row) => drawn(line, cursor(row))));
    view.scrollTop = view.scrollHeight;
    isPainted = true;
  }

  function connect() {
    const { task, command } = Object.fromEntries(new FormData(form));
    const url = new URL(root.dataset.url, location);
    url.protocol = url.protocol.replace("http", "ws");
    const parameters = { task, tty: true, command: JSON.stringify(words(command)), session_key: sessionKey() };
    url.search = new URLSearchParams(parameters);
    socket?.close();
    const own = new WebSocket(url);
    const decoder = new TextDecoder();
    let ending = "It could not be started: is the task running, and does it have this command?";
    socket = own;
    screen = new Screen(...measure(), type);
    own.onopen = () => {
      status.textContent = "Connected. Shift+Tab leaves the terminal";
      ending = "The connection was lost";
      fit();
      keyboard.focus();
    };
    own.onmessage = ({ data }) => {
      const { stdout, stderr, result } = JSON.parse(data);
      if (result) ending = `It exited with code ${result.exit_code}`;
      if (!stdout && !stderr) return;
      const output = Uint8Array.from(atob((stdout ?? stderr).data), (byte) => byte.charCodeAt(0));
      screen.write(decoder.decode(output, { stream: true }));
      if (isPainted) requestAnimationFrame(paint);
      isPainted = false;
    };
    own.onclose = ({ reason }) => own === socket && (status.textContent = reason || ending);
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    connect();
  });
  view.addEventListener("click", () => getSelection().isCollapsed && keyboard.focus({ preventScroll: true }));
  keyboard.addEventListener("keydown", (event) => {
    const sequence = sequenceOf(event, screen?.applicationKeys);
    if (!sequence) return;
    event.preventDefault();
    type(sequence);
  });
  for (const kind of ["input", "compositionend"]) {
    keyboard.addEventListener(kind, ({ isComposing }) => {
      if (isComposing || !keyboard.value) return;
      type(keyboard.value.replaceAll("\n", "\r"));
      keyboard.value = "";
    });
  }
  new ResizeObserver(fit).observe(view);
}

/** Splits at spaces, except within quotes. */
const words = (command) =>
  Array.from(command.matchAll(/"([^"]*)"|'([^']*)'|(\S+)/g), ([, double, single, bare]) => double ?? single ?? bare);

/** The control sequence that a key sends; none for plain text and for the browser's own shortcuts. */
function sequenceOf({ key, ctrlKey, shiftKey, altKey, metaKey, isComposing }, applicationKeys) {
  if (metaKey || isComposing || (shiftKey && (ctrlKey || key === "Tab"))) return null;
  if (ctrlKey && !altKey && /^[a-uw-z[\\\]]$/.test(key)) return String.fromCharCode(key.charCodeAt(0) & 31);
  return ARROWS[key] ? `\x1b${applicationKeys ? "O" : "["}${ARROWS[key]}` : KEYS[key];
}

function drawn(line, cursor = -1) {
  const row = element("div", {});
  for (let column = 0; column < Math.max(line.length, cursor + 1); column++) {
    const { character = " ", style: { bold, reverse, foreground, background } = {} } = line[column] ?? {};
    const colours = [foreground != null && `ink-${foreground % 8}`, background != null && `paper-${background % 8}`];
    const classes = [bold && "bold", reverse && "reverse", column === cursor && "cursor", ...colours];
    const className = classes.filter(Boolean).join(" ");
    if (row.lastChild?.className !== className) row.append(element("span", { className }));
    row.lastChild.textContent += character;
  }
  return row;
}
