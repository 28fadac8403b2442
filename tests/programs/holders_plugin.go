// Built with holders.go, it loads the plugin that PLUGIN names. Built alone it is that plugin, and keeps 30 MB.
package main

// Only a program that can call C has plugins.

import "C"

import (
	"os"
	"plugin"
)

var Rows [][]byte

func init() {
	if path := os.Getenv("PLUGIN"); path != "" {
		os.Unsetenv("PLUGIN")
		if _, failure := plugin.Open(path); failure != nil {
			panic(failure)
		}
		return
	}
	for len(Rows) < 30_000 {
		Rows = append(Rows, make([]byte, 1000))
	}
}
