// Keeps Buffers, and then prints the count and the stack trace of each size. Its arguments are a scenario and a
// number of rounds.
"use strict";
const fs = require("node:fs");
const vm = require("node:vm");

const kept = [];
const counts = {};
Error.stackTraceLimit = Infinity;
Error.prepareStackTrace = (_, sites) => sites;

function trace() {
  const sites = new Error().stack.slice(2).filter((site) => !site.isAsync() && site.getFileName());
  return sites.map((site) => [site.getFunctionName(), site.getFileName(), site.getLineNumber()]);
}

/** Call it on the line that allocates. */
function keep(size, buffer) {
  counts[size] ??= { count: 0, frames: trace() };
  if (counts[size].count++ % 8 === 0) kept.push(buffer);
}

function cacheReply(size) {
  keep(size, Buffer.alloc(size));
}

class Cache {
  put(key) {
    // Garbage, so that the collector runs.
    this.last = new Array(100).fill(`é😀${key}`);
    keep(5002, Buffer.alloc(5002));
    keep(5003, Buffer.alloc(5003));
  }
}

function handle(cache, key) {
  cacheReply(5001);
  cache.put(key);
  [5004].forEach((size) => cacheReply(size));
}

async function later() {
  await null;
  cacheReply(5005);
}

/** Lets heaptrace name the frames so far, before their code can be collected. */
function catchUp() {
  if (!process.env.CATCH_UP) return;
  fs.writeSync(1, "waiting\n");
  fs.readSync(0, Buffer.alloc(1));
}

function serve(rounds) {
  const cache = new Cache();
  for (let round = 0; round < rounds; round++) {
    // Another type of key throws optimized code away.
    handle(cache, round > rounds * 0.75 ? { round } : round);
    if (round % (rounds / 200) === 0) catchUp();
    if (round % (rounds / 4) === 0) globalThis.gc();
  }
}

const scenarios = {
  async leaks(rounds) {
    serve(rounds);
    for (let round = 0; round < rounds / 10; round++) {
      await later();
      if (round % (rounds / 200) === 0) catchUp();
    }
  },
  // Each script's functions get the addresses of an earlier one's.
  plugins(rounds) {
    for (let number = 100; number < 100 + rounds; number++) {
      const source = `(job) => {\r\n function plugin${number}() {\r\n job(${6000 + number}); }\n plugin${number}(); }`;
      const plugin = vm.runInThisContext(source, { filename: `plugin${number}.js`, lineOffset: number });
      for (let call = 0; call < 600; call++) plugin(cacheReply);
      catchUp();
      globalThis.gc({ type: "major", flavor: "last-resort" });
    }
  },
  // Frames that are on the stack while their code is thrown away.
  deoptimized(rounds) {
    const native = (name) => new Function("it", `%${name}(it)`);
    function inner(isLast) {
      if (isLast) native("DeoptimizeFunction")(outer);
      for (let round = 0; isLast && round < rounds; round++) cacheReply(5006);
    }
    function middle(isLast) {
      inner(isLast);
    }
    function outer(isLast) {
      inner(false);
      middle(isLast);
      inner(false);
    }
    native("NeverOptimizeFunction")(inner);
    [outer, middle].forEach(native("PrepareFunctionForOptimization"));
    outer(false);
    native("OptimizeFunctionOnNextCall")(outer);
    outer(false);
    outer(true);
  },
  objects(rounds) {
    for (let round = 0; round < rounds; round++) kept.push(new Array(125).fill(round));
  },
  replies(rounds) {
    for (let round = 0; round < rounds; round++) cacheReply(70001);
  },
};

async function main() {
  fs.writeSync(1, "ready\n");
  fs.readSync(0, Buffer.alloc(1));
  await scenarios[process.argv[2]](Number(process.argv[3]));
  fs.writeSync(1, `${JSON.stringify(counts)}\n`);
  fs.readSync(0, Buffer.alloc(1));
}

main();
