// Keeps memory in every way that Go has, and prints the bytes of each variable as runtime.ReadMemStats counts them.
// Then it answers each line of input with the runtime's figures.
//
// Usage: holders kept | busy | growing | seeping | garbage | freed | blocked | piling | goroutines COUNT | map COUNT | list COUNT
package main

import (
	"bufio"
	"container/list"
	"context"
	"encoding/json"
	"io"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

type Session struct {
	id      int
	user    string
	history []byte
}

type Job struct {
	payload [200]byte
	next    *Job
}

type Server struct {
	lock     sync.Mutex
	name     string
	sessions map[string]*Session
	queue    []*Job
	inbox    chan *Job
	sink     io.Writer
}

type Recorder struct{ pages [][]byte }

func (recorder *Recorder) Write(text []byte) (int, error) {
	recorder.pages = append(recorder.pages, append([]byte(nil), text...))
	return len(text), nil
}

type Settings struct{ routes []string }

type key struct{}

var (
	server   = &Server{name: "shop"}
	counts   map[int]int
	header   []byte
	hook     func() int
	request  context.Context
	cache    sync.Map
	recent   list.List
	jobs     *Job
	settings atomic.Pointer[Settings]
	scratch  []byte
	hint     func() uintptr
	truth    = map[string]uint64{}
)

func figures() (stats runtime.MemStats) {
	runtime.ReadMemStats(&stats)
	return
}

func live() uint64 {
	runtime.GC()
	runtime.GC()
	return figures().HeapAlloc
}

//go:noinline
func measure(path string, fill func()) {
	before := live()
	fill()
	truth[path] = live() - before
}

//go:noinline
func login(id int) {
	user := "secret-user-" + strconv.Itoa(id)
	server.lock.Lock()
	server.sessions[user] = &Session{id: id, user: user, history: make([]byte, 400)} // allocates a session
	server.lock.Unlock()
}

//go:noinline
func logout(id int) {
	server.lock.Lock()
	delete(server.sessions, "secret-user-"+strconv.Itoa(id))
	server.lock.Unlock()
}

func repeat(times int, do func(int)) {
	for index := 0; index < times; index++ {
		do(index)
	}
}

//go:noinline
func count(number int) { counts[number] = number }

func keep() {
	measure("main.server.sessions", func() { repeat(60_000, login) })
	measure("main.jobs", func() { repeat(100_000, func(int) { jobs = &Job{next: jobs} }) })
	measure("main.server.queue", func() { repeat(70_000, func(int) { server.queue = append(server.queue, new(Job)) }) })
	measure("main.server.inbox", func() {
		server.inbox = make(chan *Job, 20_000)
		repeat(15_000, func(int) { server.inbox <- new(Job) })
	})
	measure("main.server.sink.pages", func() {
		server.sink = new(Recorder)
		repeat(900, func(int) { server.sink.Write(make([]byte, 4000)) })
	})
	measure("main.counts", func() {
		counts = map[int]int{}
		repeat(100_000, count)
	})
	measure("main.header", func() { header = filled(5 << 20)[100:108] })
	measure("main.hook.<captured by main.counter.func1>", func() { hook = counter(filled(3 << 20)) })
	measure("main.request.Context.val", func() {
		var cancel func()
		request, cancel = context.WithCancel(context.WithValue(context.Background(), key{}, filled(2<<20)))
		cancel()
	})
	measure("main.cache", func() { repeat(5000, func(index int) { cache.Store(index, &Session{history: make([]byte, 400)}) }) })
	measure("main.recent", func() { repeat(9000, func(int) { recent.PushBack(new(Job)) }) })
	measure("main.settings.routes", func() {
		routes := make([]string, 3000)
		repeat(len(routes), func(index int) { routes[index] = string(filled(700)) })
		settings.Store(&Settings{routes})
	})
	measure("<pending timers>", func() { repeat(3000, func(int) { remind(filled(1000)) }) })
	measure("<objects with finalizers>", func() {
		repeat(8000, func(int) {
			job := new(Job)
			job.next = &Job{next: job}
			runtime.SetFinalizer(job, func(*Job) {})
		})
	})
	measure("main.consume.<locals>.backlog", func() {
		ready := make(chan bool)
		go consume(ready)
		<-ready
	})
}

//go:noinline
func filled(size int) []byte {
	bytes := make([]byte, size)
	repeat(size, func(index int) { bytes[index] = 1 })
	return bytes
}

//go:noinline
func counter(bytes []byte) func() int { return func() int { return len(bytes) } }

// A number holds nothing, though it is an address.
//
//go:noinline
func remember(address uintptr, offset *int) func() uintptr {
	return func() uintptr { return address + uintptr(*offset) }
}

//go:noinline
func remind(note []byte) { time.AfterFunc(time.Hour, func() { scratch = note }) }

//go:noinline
func consume(ready chan bool) {
	var backlog []*Job
	for len(backlog) < 12_000 {
		backlog = append(backlog, new(Job))
	}
	hint = remember(uintptr(unsafe.Pointer(&backlog[0])), new(int))
	ready <- true
	for <-ready {
		backlog = append(backlog, backlog[0])
	}
}

// churn replaces the entries of the three largest variables at full speed, while the collector runs without a rest.
func churn() {
	go func() {
		for {
			runtime.GC()
		}
	}()
	for id := 60_000; ; id++ {
		login(id)
		logout(60_000 + id - 60_100)
		jobs = &Job{next: jobs.next}
		server.queue[id%len(server.queue)] = new(Job)
	}
}

//go:noinline
func answer(results chan []byte) {
	reply := make([]byte, 512)
	results <- reply // waits for a reader
}

//go:noinline
func serve(int) {
	go answer(make(chan []byte)) // starts a goroutine
}

func everyMillisecond(do func(int)) {
	for tick := 0; ; tick++ {
		do(tick)
		time.Sleep(time.Millisecond)
	}
}

//go:noinline
func render(int) { scratch = filled(16 << 10) }

func main() {
	server.sessions = map[string]*Session{}
	size, _ := strconv.Atoi(os.Args[len(os.Args)-1])
	switch os.Args[1] {
	case "kept":
		keep()
	case "busy":
		keep()
		go churn()
	case "growing":
		header = filled(40 << 20)
		go everyMillisecond(func(tick int) {
			repeat(10, func(index int) { login(10*tick + index) })
			render(tick)
		})
	case "seeping":
		header = filled(20 << 20)
		go everyMillisecond(func(tick int) {
			login(tick)
			render(tick)
		})
	case "garbage":
		header = filled(20 << 20)
		go everyMillisecond(render)
	case "freed":
		repeat(3000, func(int) { recent.PushBack(filled(64 << 10)) })
		recent.Init()
		live()
	case "blocked":
		measure("<objects with finalizers>", func() {
			repeat(50_000, func(int) { runtime.SetFinalizer(new(Job), func(*Job) { select {} }) })
		})
	case "piling":
		go everyMillisecond(serve)
	case "goroutines":
		repeat(size, serve)
		time.Sleep(100 * time.Millisecond)
	case "map":
		repeat(size/3, func(id int) { server.sessions[strconv.Itoa(id)] = &Session{id: id, history: make([]byte, 24)} })
	case "list":
		repeat(size, func(int) { jobs = &Job{next: jobs} })
	}
	output := json.NewEncoder(os.Stdout)
	output.Encode(truth)
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		began := time.Now()
		if input.Text() == "collect" {
			runtime.GC()
		}
		stats := figures()
		output.Encode(map[string]any{
			"seconds": time.Since(began).Seconds(), "goroutines": runtime.NumGoroutine(), "rate": runtime.MemProfileRate,
			"heap": stats.HeapAlloc, "stacks": stats.StackInuse, "goal": stats.NextGC, "collections": stats.NumGC,
		})
	}
	// This keeps the linker from dropping the variables.
	runtime.KeepAlive([]any{header, hook, hint, request, scratch})
}
