import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.lang.ref.PhantomReference;
import java.lang.ref.ReferenceQueue;
import java.lang.ref.SoftReference;
import java.lang.ref.WeakReference;
import java.nio.ByteBuffer;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.LinkedList;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.TreeMap;
import java.util.WeakHashMap;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.locks.LockSupport;

/**
 * Holders SCENARIO [COUNT] fills the heap and prints "ready". A line with the name of a static field then clears that field,
 * so that two histograms tell what it held. The reply is the metaspace that the plugins took.
 */
public class Holders {
    static final class Order {
        final long id;
        final String note;

        Order(long id) {
            this.id = id;
            note = "order number " + id;
        }
    }

    static final class Event {
        final Event next;
        final byte[] body = new byte[40];

        Event(Event next) {
            this.next = next;
        }
    }

    static final class Registry {
        final Map<Long, Order> byId = new HashMap<>();
        final List<String> names = new ArrayList<>();
    }

    /** Each loader has a copy of its own. */
    public static final class Plugin {
        static final byte[] TABLE = new byte[2000];
    }

    static final class PluginLoader extends ClassLoader {
        Object load(byte[] code) throws ReflectiveOperationException {
            return defineClass("Holders$Plugin", code, 0, code.length).getConstructor().newInstance();
        }
    }

    static volatile Registry registry;
    static volatile Event newest;
    static volatile LinkedBlockingQueue<Order> backlog;
    static volatile Object sink;
    /** Clearing it ends the work. */
    static volatile Object running = true;
    static long metaspaceGrowth;
    static Object concurrent, tree, set, lru, linked, deque, wrapped, array, buffers, weak, soft, plugins, leak;
    static final ThreadLocal<List<Order>> BATCH = new ThreadLocal<>();

    static <T extends java.util.Collection<Order>> T orders(T all, int count) {
        for (int id = 0; id < count; id++) {
            all.add(new Order(id));
        }
        return all;
    }

    static Map<Long, Order> byId(Map<Long, Order> all, int count) {
        for (long id = 1000; id < 1000 + count; id++) {
            all.put(id, new Order(id));
        }
        return all;
    }

    static void start(Runnable work) {
        Thread thread = new Thread(work);
        thread.setDaemon(true);
        thread.start();
    }

    static void every(long nanoseconds, Runnable work) {
        start(() -> {
            while (running != null) {
                work.run();
                LockSupport.parkNanos(nanoseconds);
            }
        });
    }

    static void makeGarbage() {
        every(500_000, () -> {
            for (int i = 0; i < 500; i++) {
                sink = new byte[200];
            }
        });
    }

    /** The first thousand events are made anew all the time, and the queue is worked off as fast as it is filled. */
    static void busy(int count) {
        registry = new Registry();
        byId(registry.byId, count);
        for (int i = 0; i < count; i++) {
            newest = new Event(newest);
        }
        backlog = orders(new LinkedBlockingQueue<>(), count / 2);
        makeGarbage();
        every(1_000_000, () -> {
            synchronized (Holders.class) {
                Event rest = newest;
                for (int i = 0; i < 1000 && rest != null; i++) {
                    rest = rest.next;
                }
                for (int i = 0; i < 1000 && rest != null; i++) {
                    rest = new Event(rest);
                }
                newest = rest;
                if (backlog != null) {
                    backlog.add(new Order(backlog.remove().id));
                }
            }
        });
    }

    static void work(int count) {
        BATCH.set(orders(new ArrayList<>(), count));
        List<Order> pending = orders(new ArrayList<>(), 2 * count);
        synchronized (BATCH) {
            BATCH.notifyAll();
        }
        while (!pending.isEmpty()) {
            LockSupport.park();
        }
    }

    static void shapes(int count) throws InterruptedException {
        concurrent = byId(new ConcurrentHashMap<>(), count);
        tree = byId(new TreeMap<>(), count);
        lru = byId(new LinkedHashMap<>(), count);
        wrapped = Collections.synchronizedMap(byId(new HashMap<>(), count));
        set = orders(new HashSet<>(), count);
        linked = orders(new LinkedList<>(), count);
        deque = orders(new ArrayDeque<>(), count);
        array = orders(new ArrayList<>(), count).toArray(new Order[0]);
        List<ByteBuffer> direct = new ArrayList<>();
        for (int i = 0; i < 20; i++) {
            direct.add(ByteBuffer.allocateDirect(1 << 20).position(100).slice());
        }
        buffers = direct;
        soft = new SoftReference<>(new long[1 << 20]);
        // They are nearer to the orders than the collections are.
        Map<Object, String> keys = new WeakHashMap<>(Map.of(linked, ""));
        weak = new Object[] {new WeakReference<>(registry = new Registry()), new PhantomReference<>(deque, new ReferenceQueue<>()), keys};
        byId(registry.byId, count);
        synchronized (BATCH) {
            start(() -> work(count));
            BATCH.wait();
        }
    }

    static Runnable loadPlugins(int count) throws IOException {
        List<Object> all = new ArrayList<>();
        plugins = all;
        try (InputStream file = Holders.class.getResourceAsStream("Holders$Plugin.class")) {
            byte[] code = file.readAllBytes();
            return () -> {
                try {
                    for (int i = 0; i < count; i++) {
                        all.add(new PluginLoader().load(code));
                    }
                    new PluginLoader().load(code);
                } catch (ReflectiveOperationException error) {
                    throw new IllegalStateException(error);
                }
            };
        }
    }

    static long metaspace() {
        return ManagementFactory.getMemoryPoolMXBeans().stream().filter(pool -> pool.getName().equals("Metaspace"))
            .mapToLong(pool -> pool.getUsage().getCommitted()).sum();
    }

    public static void main(String[] arguments) throws Exception {
        int count = arguments.length > 1 ? Integer.parseInt(arguments[1]) : 0;
        switch (arguments[0]) {
            case "busy":
                busy(count);
                break;
            case "shapes":
                shapes(count);
                break;
            case "plugins":
                long before = metaspace();
                loadPlugins(count).run();
                metaspaceGrowth = metaspace() - before;
                break;
            case "reloads":
                every(20_000_000, loadPlugins(count));
                break;
            case "leaks":
                Set<Order> kept = new HashSet<>();
                leak = kept;
                every(10_000_000, () -> orders(kept, count));
                makeGarbage();
                break;
            case "replaces":
                busy(count);
                Random random = new Random(1);
                every(1_000_000, () -> {
                    Registry now = registry;
                    for (int i = 0; i < 500 && now != null; i++) {
                        long id = 1000 + random.nextInt(count);
                        now.byId.put(id, new Order(id));
                    }
                });
                break;
            case "fills":
                List<byte[]> all = new LinkedList<>();
                leak = all;
                while (all.size() < Runtime.getRuntime().maxMemory() / 1200) {
                    all.add(new byte[1000]);
                }
                break;
            case "drops":
                every(10_000_000, () -> java.nio.ByteBuffer.allocateDirect(200_000));
                break;
            case "collects":
                busy(count);
                every(1_000_000, System::gc);
                break;
            default:
                makeGarbage();
        }
        System.out.println("ready");
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String field; (field = input.readLine()) != null; ) {
            synchronized (Holders.class) {
                Holders.class.getDeclaredField(field).set(null, null);
            }
            System.out.println(metaspaceGrowth);
        }
    }
}
