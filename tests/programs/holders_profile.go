// Built with holders.go, it keeps Go's sampling on. At SIGUSR1 it writes the runtime's own profiles to the directory
// that PROFILES names, and then prints a line.
package main

import (
	"os"
	"os/signal"
	"path/filepath"
	"runtime/pprof"
	"syscall"
)

func init() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR1)
	go func() {
		for range signals {
			for _, name := range []string{"heap", "goroutine"} {
				file, _ := os.Create(filepath.Join(os.Getenv("PROFILES"), name))
				pprof.Lookup(name).WriteTo(file, 0)
				file.Close()
			}
			os.Stdout.WriteString("written\n")
		}
	}()
}
