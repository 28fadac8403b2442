// Calls the addon that its argument names.
const keep = require(process.argv[2]);

function handle() {
  keep(); // calls
}

process.stdin.on("data", () => {
  for (let n = 0; n < 100; n++) handle();
  console.log("done");
});
console.log("ready");
