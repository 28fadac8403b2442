// Fills Go's heap, and writes a heap profile to the file that its argument names.
package main

import (
	"fmt"
	"os"
	"runtime"
	"runtime/pprof"
	"strings"
)

var rows []string

func addRows() {
	for len(rows) < 100_000 {
		rows = append(rows, strings.Repeat("x", 1000))
	}
}

func main() {
	addRows()
	runtime.GC()
	file, err := os.Create(os.Args[1])
	if err != nil || pprof.WriteHeapProfile(file) != nil {
		os.Exit(4)
	}
	fmt.Println("ready")
	fmt.Scanln()
}
