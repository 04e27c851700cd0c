// A terminal's screen: the subset of xterm's control sequences that shells, pagers and editors use.

const PLAIN = { bold: false, reverse: false, foreground: null, background: null };
const SCROLLBACK_MAX = 1000;
const SEQUENCE_LENGTH_MAX = 4096;
const COMMAND = /\x1b\[([?>=]?)([0-9;:]*)[ -/]*([@-~])/;
/** A control string, such as a window's title. These are ignored. */
const STRING = /\x1b[\]P][^\x07\x1b]*(?:\x07|\x1b\\)/;
const ESCAPE = /\x1b[ -/]*([0-OQ-Z\\^-~])/;
const TOKEN = new RegExp([COMMAND, STRING, ESCAPE, /([^\x1b])/].map((kind) => kind.source).join("|"), "uy");
const UNFINISHED = /\x1b(?:\[[ -?]*|[\]P][^\x07\x1b]*\x1b?|[ -/]*)$/y;

export class Screen {
  /** Lines that have scrolled off the top since the caller last took them. A line is an array of `{ character, style }`. */
  scrolledOff = [];
  row = 0;
  column = 0;
  showsCursor = true;
  /** xterm's application cursor keys mode, in which the arrow keys send other sequences. */
  applicationKeys = false;
  #style = PLAIN;
  #saved = [0, 0];
  /** The primary screen's lines and cursor, while a program uses the alternate screen. */
  #primary = null;
  #unfinished = "";

  /** `reply` is called with the answers to a program's queries, such as for the cursor's position. */
  constructor(rows, columns, reply) {
    Object.assign(this, { lines: [], reply });
    this.resize(rows, columns);
  }

  resize(rows, columns) {
    for (; this.row >= rows; this.row--) this.scrolledOff.push(this.lines.shift());
    const lines = Array.from({ length: rows }, (_, row) => this.lines[row] ?? []);
    Object.assign(this, { rows, columns, lines, top: 0, bottom: rows - 1 });
  }

  write(more) {
    const text = this.#unfinished + more;
    this.#unfinished = "";
    for (let at = 0; at < text.length; ) {
      TOKEN.lastIndex = UNFINISHED.lastIndex = at;
      const token = TOKEN.exec(text);
      if (!token && text.length - at < SEQUENCE_LENGTH_MAX && UNFINISHED.test(text)) {
        this.#unfinished = text.slice(at);
        return;
      }
      const [whole, prefix, numbers, command, escape, character] = token ?? ["\x1b"];
      at += whole.length;
      if (command) this.#command(prefix + command, numbers.split(/[;:]/).map(Number));
      else if (escape && whole.length === 2) this.#escape(escape);
      else if (character) this.#character(character);
    }
  }

  #character(character) {
    if (character === "\r") this.column = 0;
    else if (character === "\n") this.#lineFeed();
    else if (character === "\b") this.#move(this.row, this.column - 1);
    else if (character === "\t") this.#move(this.row, (this.column | 7) + 1);
    else if (character >= " ") {
      if (this.column >= this.columns) this.write("\r\n");
      this.lines[this.row][this.column++] = { character, style: this.#style };
    }
  }

  #escape(letter) {
    if (letter === "7") this.#saved = [this.row, this.column];
    else if (letter === "8") this.#move(...this.#saved);
    else if (letter === "D") this.#lineFeed();
    else if (letter === "M" && this.row === this.top) this.#scroll(this.top, -1);
    else if (letter === "M") this.#move(this.row - 1, this.column);
    else if (letter === "c") this.#command("J", [2]);
  }

  #command(name, numbers) {
    const { row, column, rows, columns, lines } = this;
    const [first, second] = numbers;
    const count = Math.min(first || 1, Math.max(rows, columns));
    const erase = (line, from, to) => {
      line.length = columns;
      line.fill({ character: " ", style: { ...PLAIN, background: this.#style.background } }, from, to);
    };
    const eraseInLine = () => erase(lines[row], first ? 0 : column, first === 1 ? column + 1 : columns);
    switch (name) {
      case "A": return this.#move(row - count, column);
      case "B": return this.#move(row + count, column);
      case "C": return this.#move(row, column + count);
      case "D": return this.#move(row, column - count);
      case "G": return this.#move(row, count - 1);
      case "d": return this.#move(count - 1, column);
      case "H": case "f": return this.#move(count - 1, (second || 1) - 1);
      case "K": return eraseInLine();
      case "J":
        lines.slice(first ? 0 : row + 1, first === 1 ? row : rows).forEach((line) => erase(line, 0, columns));
        return eraseInLine();
      case "X": return erase(lines[row], column, column + count);
      case "P": return lines[row].splice(column, count);
      case "@":
        lines[row].splice(column, 0, ...Array(count));
        return lines[row].splice(columns);
      case "L": return this.#scroll(row, -count);
      case "M": return this.#scroll(row, count);
      case "S": return this.#scroll(this.top, count);
      case "T": return this.#scroll(this.top, -count);
      case "r":
        [this.top, this.bottom] = [Math.min(count, rows) - 1, Math.min(second || rows, rows) - 1];
        return this.#move(0, 0);
      case "m": return (this.#style = restyled(this.#style, numbers));
      case "n": return first === 6 && this.reply(`\x1b[${row + 1};${column + 1}R`);
      case "?h": case "?l": return numbers.forEach((mode) => this.#setMode(mode, name === "?h"));
    }
  }

  #setMode(mode, on) {
    if (mode === 1) this.applicationKeys = on;
    if (mode === 25) this.showsCursor = on;
    if (![47, 1047, 1049].includes(mode) || on === Boolean(this.#primary)) return;
    const { lines, row, column } = this;
    Object.assign(this, on ? { lines: [] } : this.#primary);
    this.#primary = on ? { lines, row, column } : null;
    this.resize(this.rows, this.columns);
  }

  #move(row, column) {
    this.row = Math.max(0, Math.min(row, this.rows - 1));
    this.column = Math.max(0, Math.min(column, this.columns - 1));
  }

  #lineFeed() {
    if (this.row !== this.bottom) return this.#move(this.row + 1, this.column);
    if (this.top === 0 && !this.#primary) this.scrolledOff.push(this.lines[0]);
    if (this.scrolledOff.length > SCROLLBACK_MAX) this.scrolledOff.shift();
    this.#scroll(this.top, 1);
  }

  /** Moves the lines from `from` to the bottom margin up by `count`, or down if that is negative. */
  #scroll(from, count) {
    const moved = this.lines.slice(from, this.bottom + 1);
    moved.forEach((_, offset) => (this.lines[from + offset] = moved[offset + count] ?? []));
  }
}

/** Applies SGR codes to a style. Only the sixteen numbered colours are kept; any other becomes the default. */
function restyled(old, [...codes]) {
  let style = { ...old };
  while (codes.length) {
    const code = codes.shift();
    const part = (code >= 40 && code < 50) || code >= 100 ? "background" : "foreground";
    if (code === 0) style = { ...PLAIN };
    else if (code === 1 || code === 22) style.bold = code === 1;
    else if (code === 7 || code === 27) style.reverse = code === 7;
    else if (code === 39 || code === 49) style[part] = null;
    else if (code === 38 || code === 48) {
      const [form, colour] = codes.splice(0, codes[0] === 5 ? 2 : 4);
      style[part] = form === 5 && colour < 16 ? colour : null;
    } else if (code >= 30 && code < 50) style[part] = code % 10;
    else if (code >= 90) style[part] = (code % 10) + 8;
  }
  return style;
}
