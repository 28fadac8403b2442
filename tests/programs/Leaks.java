import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.lang.reflect.Field;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.StringJoiner;
import java.util.TreeMap;
import java.util.function.IntConsumer;
import java.util.zip.Inflater;
import sun.misc.Unsafe;

/**
 * Leaks native memory, and then prints the count and the stack trace of each size of block. Its arguments are
 * jni_leak.c's library, a scenario and a number of rounds.
 */
public class Leaks {
    /** The size of zlib's z_stream. */
    static final int STREAM = 112;
    static final List<Object> kept = new ArrayList<>();
    static final Map<Integer, StackTraceElement[]> traces = new TreeMap<>();
    static final Map<Integer, Integer> counts = new TreeMap<>();
    static final boolean CATCH_UP = System.getenv("CATCH_UP") != null;
    static Unsafe unsafe;

    static native long decode(int size);

    /** Call it on the line that allocates. */
    public static synchronized void keep(int size, Object block) {
        kept.add(block);
        counts.merge(size, 1, Integer::sum);
        if (!traces.containsKey(size)) {
            traces.put(size, new Throwable().getStackTrace());
        }
    }

    /** Lets heaptrace name the frames so far, before their code can be unloaded. */
    static synchronized void catchUp() {
        if (!CATCH_UP) {
            return;
        }
        System.out.println("waiting");
        try {
            System.in.read();
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static void inflater() {
        keep(STREAM, new Inflater());
    }

    static void direct(int size) {
        keep(size, ByteBuffer.allocateDirect(size));
    }

    static void jni(int size) {
        keep(size, decode(size));
    }

    public static void raw(int size) {
        keep(size, unsafe.allocateMemory(size));
    }

    static class Handler {
        void handle(int size) {
            direct(size);
            inflater();
        }
    }

    /** Loading it throws away the code that took Handler to have no subclass. */
    static class Other extends Handler {
        @Override
        void handle(int size) {}
    }

    static void serve(Handler handler, int round, int rounds) throws Exception {
        handler.handle(1016);
        jni(1032);
        raw(1048);
        if (round == rounds * 3 / 4) {
            Class.forName("Leaks$Other").getDeclaredConstructor().newInstance();
        }
        if (round % 250 == 0) {
            catchUp();
        }
        if (round % (rounds / 4) == 0) {
            System.gc();
        }
    }

    /** Is compiled as it goes, beside another thread. */
    static void leaks(int rounds, Thread worker) throws Exception {
        worker.start();
        Handler handler = new Handler();
        for (int round = 0; round < rounds; round++) {
            serve(handler, round, rounds);
        }
        worker.join();
    }

    static void inflaters(int rounds) {
        for (int round = 0; round < rounds; round++) {
            inflater();
        }
    }

    public static class Plugin000 implements IntConsumer {
        @Override
        public void accept(int size) {
            raw(size);
        }
    }

    /** Defines a class that differs from Plugin000 in its name alone. */
    static class Loader extends ClassLoader {
        IntConsumer plugin(String original, int number) throws Exception {
            String name = String.format("Plugin%03d", number);
            byte[] code = original.replace("Plugin000", name).getBytes(StandardCharsets.ISO_8859_1);
            return (IntConsumer) defineClass(null, code, 0, code.length).getConstructor().newInstance();
        }
    }

    static void plugin(String original, int number) throws Exception {
        IntConsumer plugin = new Loader().plugin(original, number);
        for (int call = 0; call < 600; call++) {
            plugin.accept(2000 + 8 * number);
            // Until heaptrace has seen a class, it cannot rule out that another has taken its place.
            if (call == 0) {
                catchUp();
            }
        }
        catchUp();
    }

    /** Each class gets the addresses of one that was unloaded, and so does its compiled code. */
    static void plugins(int rounds) throws Exception {
        try (InputStream file = Leaks.class.getResourceAsStream("Leaks$Plugin000.class")) {
            String original = new String(file.readAllBytes(), StandardCharsets.ISO_8859_1);
            for (int number = 1; number <= rounds; number++) {
                plugin(original, number);
                // The trace holds on to the class.
                traces.replaceAll((size, trace) -> copy(trace));
                System.gc();
            }
        }
    }

    static StackTraceElement[] copy(StackTraceElement[] trace) {
        StackTraceElement[] copy = new StackTraceElement[trace.length];
        for (int at = 0; at < trace.length; at++) {
            StackTraceElement it = trace[at];
            copy[at] = new StackTraceElement(it.getClassName(), it.getMethodName(), it.getFileName(), it.getLineNumber());
        }
        return copy;
    }

    static void report() {
        StringJoiner output = new StringJoiner(",", "{", "}");
        traces.forEach((size, trace) -> {
            StringJoiner frames = new StringJoiner(",", "[", "]");
            for (int at = 1; at < trace.length; at++) {
                StackTraceElement it = trace[at];
                frames.add(String.format(
                        "[\"%s.%s\",\"%s\",%d]", it.getClassName(), it.getMethodName(), it.getFileName(), it.getLineNumber()));
            }
            output.add(String.format("\"%d\":{\"count\":%d,\"frames\":%s}", size, counts.get(size), frames));
        });
        System.out.println(output);
    }

    public static void main(String[] arguments) throws Exception {
        System.load(arguments[0]);
        Field field = Unsafe.class.getDeclaredField("theUnsafe");
        field.setAccessible(true);
        unsafe = (Unsafe) field.get(null);
        new Inflater().end();
        int rounds = Integer.parseInt(arguments[2]);
        Thread worker = new Thread(() -> {
            for (int round = 0; round < rounds; round++) {
                jni(1064);
            }
        });
        System.out.println("ready");
        System.in.read();
        switch (arguments[1]) {
            case "leaks":
                leaks(rounds, worker);
                break;
            case "arrays":
                for (int round = 0; round < rounds; round++) {
                    kept.add(new byte[1000]);
                }
                break;
            case "plugins":
                plugins(rounds);
                break;
            default:
                inflaters(rounds);
        }
        report();
        System.in.read();
    }
}
