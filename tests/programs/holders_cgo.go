// Built with holders.go, it keeps 50 MB of malloc's in a variable of Go's.
package main

// #include <stdlib.h>
// #include <string.h>
import "C"

import "unsafe"

var buffers []unsafe.Pointer

func init() {
	for len(buffers) < 1000 {
		buffers = append(buffers, C.memset(C.malloc(50_000), 1, 50_000))
	}
}
