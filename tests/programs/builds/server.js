// The entry of a program that is bundled.
const { Cache } = require("./cache.js");

process.stdin.on("data", () => {
  new Cache().fillWith(100); // starts
  console.log("done");
});
console.log("ready");
