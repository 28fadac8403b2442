import java.lang.reflect.Field;
import sun.misc.Unsafe;

/** Leaks 300 of 400 blocks through JNI, and as many through Unsafe. Its argument is jni_leak.c's library. */
public class Leaks {
    static Unsafe unsafe;

    static native void decode(int size, boolean leak);

    static void throughJni(int size, boolean leak) {
        decode(size, leak);
    }

    static void throughUnsafe(int size, boolean leak) {
        long block = unsafe.allocateMemory(size);
        if (!leak) {
            unsafe.freeMemory(block);
        }
    }

    static void serve(int requests, int size) {
        for (int i = 0; i < requests; i++) {
            throughJni(size + 1, i % 4 != 0);
            throughUnsafe(size + 8, i % 4 != 0);
        }
    }

    public static void main(String[] arguments) throws Exception {
        System.load(arguments[0]);
        Field field = Unsafe.class.getDeclaredField("theUnsafe");
        field.setAccessible(true);
        unsafe = (Unsafe) field.get(null);
        // Enough for the JIT to compile them.
        for (int i = 0; i < 1000; i++) {
            serve(4, 8);
        }
        System.out.println("ready");
        System.in.read();
        serve(400, 70_000);
        System.out.println("done");
        System.in.read();
    }
}
