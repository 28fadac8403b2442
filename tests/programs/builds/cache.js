// A part of a program that is bundled.
const kept = [];

function rememberReply(size) {
  kept.push(Buffer.alloc(size)); // leaks
}

class Cache {
  fillWith(count) {
    for (let n = 0; n < count; n++) rememberReply(70001); // calls
  }
}

module.exports = { Cache };
