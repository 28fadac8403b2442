// Leaks C's memory, and then prints the count and the stack trace of each size of block. With an argument, it
// fills Go's heap instead.
package main

/*
#include <stdlib.h>
void calledBack(void);
static void *make(int size) { void *block = malloc(size); __asm__ volatile(""); return block; }
static void *makeAfterCallback(int size) { calledBack(); return make(size); }
*/
import "C"

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"unsafe"
)

const rounds = 2000

type entry struct {
	Count  int     `json:"count"`
	Frames [][]any `json:"frames"`
}

var (
	counts = map[int]*entry{}
	kept   []string
	lock   sync.Mutex
	text   = strings.Repeat("x", 50000)
)

// Call it on the line that allocates.
func keep(size int, _ unsafe.Pointer) {
	lock.Lock()
	defer lock.Unlock()
	if counts[size] == nil {
		counts[size] = &entry{}
		callers := make([]uintptr, 50)
		frames := runtime.CallersFrames(callers[:runtime.Callers(2, callers)])
		for more := true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			counts[size].Frames = append(counts[size].Frames, []any{frame.Function, frame.File, frame.Line})
		}
	}
	counts[size].Count++
}

// Small enough to be inlined.
func convert(name string) *C.char { return C.CString(name) }

func leakName() {
	keep(len(text)+1, unsafe.Pointer(C.CString(text)))
}

func useName() {
	C.free(unsafe.Pointer(convert(text[1:])))
}

func viaInlined(size int) { fromC(size) }

//go:noinline
func fromC(size int) {
	keep(size, C.make(C.int(size)))
}

//go:noinline
func grow(depth int) byte {
	var room [1000]byte
	if depth > 0 {
		room[depth] = grow(depth - 1)
	}
	return room[depth/2]
}

// It moves the goroutine's stack while C is waiting.
//
//export calledBack
func calledBack() { grow(100) }

func afterCallback(done *sync.WaitGroup) {
	defer done.Done()
	keep(1002, C.makeAfterCallback(1002))
}

func main() {
	input := bufio.NewScanner(os.Stdin)
	fmt.Println("ready")
	input.Scan()
	var done sync.WaitGroup
	for len(os.Args) > 1 && len(kept) < 100000 {
		kept = append(kept, strings.Repeat("x", 1000))
	}
	for round := 0; round < rounds && kept == nil; round++ {
		done.Add(1)
		go afterCallback(&done)
		leakName()
		useName()
		viaInlined(1001)
		if round%500 == 0 {
			runtime.GC()
		}
	}
	done.Wait()
	json.NewEncoder(os.Stdout).Encode(counts)
	input.Scan()
}
