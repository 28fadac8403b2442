import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/** Has the constant that Kotlin would write if line 15 were an inlined function's. */
public class AsKotlin {
    static final String MAP = "SMAP\nMain.kt\nKotlin\n*S Kotlin\n*F\n+ 1 Main.kt\nAsKotlin\n+ 2 Buffers.kt\nBuffersKt\n"
        + "*L\n1#1,14:1\n4#2:15\n*S KotlinDebug\n*F\n+ 1 Main.kt\nAsKotlin\n*L\n9#1:15\n*E\n";
    static final List<ByteBuffer> KEPT = new ArrayList<>();

    public static void main(String[] arguments) throws Exception {
        System.out.println("ready");
        System.in.read();
        for (int $i$f$buffer = 0; $i$f$buffer < 100; $i$f$buffer++) {
            KEPT.add(ByteBuffer.allocateDirect(70_001));
        }
        System.out.println("done");
        System.in.readAllBytes();
    }
}
